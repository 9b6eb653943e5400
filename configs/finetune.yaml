# The keys of `asrkit finetune`, beside those of run.yaml.
defaults:
  - run
  - optim: adamw
  - schedule: cosine
  - logger: null
  - features: null  # MODEL decides, and a choice here must agree
  - _self_

vocabulary: keep  # extend adds pieces; replace makes a new one, as `tokenizer` says

finetune:
  model: ???  # MODEL
  trust_code: false  # --trust-code
  max_unknown_share: 0.005  # with keep: of the text's characters; past it, the run does not start
  new_pieces: 64  # with extend: at most so many, beside the characters that it lacks
  add_head: null  # ctc, transducer or attention
  reset: []  # names of parts that start from random weights, as for freeze
  freeze: []  # such as [encoder] or [encoder.subsample,encoder.blocks.*.attention]
  unfreeze_at_step: null  # from which those learn too
  freeze_batch_norm: true  # those that are not reset keep their statistics, scales and shifts
  encoder_lr_factor: 1.0  # the encoder's fraction of optim.lr
  token_lr: null  # the peak rate of new tokens' rows in the output layers and embeddings
  lora_rank: null  # with one, the encoder learns through LoRA alone
  lora_alpha: null  # null is twice the rank
  lora_layers: [encoder.blocks]  # which linear layers; attention.blocks are a decoder's
  # At the end, the last model is mixed with MODEL at each of these weights, and may become the best.
  interpolate: auto  # [0.75,0.5,0.25] if data.val names several sets; [] for none

model:  # its architecture is MODEL's, and so is each of these that is null
  features:
    dither: null
  augment:  # model.augment=null turns masking off; a Transformers model gets NeMo's usual masks
    frequency_masks: null
    frequency_width: null
    time_masks: null
    time_width: null
    time_stretch: null
    frequency_warp: null
    frequency_gain: null
  encoder:
    dropout: null
    attention_dropout: null
    stochastic_depth: null
  transducer:
    predictor:
      dropout: null
    joint:
      dropout: null
  attention:
    dropout: null
    attention_dropout: null

loss:  # for the heads that MODEL has
  ctc_weight: 0.3
  fastemit: 0.0
  clamp: null
  backend: auto
  prune: null
  ctc_backend: auto
  intermediate_ctc: 0.0
  consistency: 0.0
  otc: false
  bypass_weight: auto
  self_loop_weight: auto
  bypass_decay: 0.8
  self_loop_decay: 1.0
  sigma: null  # null is 0.02 for a TDT
  omega: null  # null is 0.1 for a TDT
  label_smoothing: 0.0
  mask_prompt: false

optim:
  lr: auto  # for AdamW at a width of 1024, 3e-5; or 1.2e-4 with LoRA, a new vocabulary or new parts

speed:
  activation_checkpointing: auto  # true with LoRA

trainer:
  max_epochs: 20  # the run's length

hydra:
  job:
    name: finetune
  help:
    template: |
      usage: asrkit finetune MODEL data.train=DATA data.val=DATA run_dir=DIR [KEY=VALUE...]

      Fine-tune a pretrained model. The same command again resumes the run.
      MODEL is a Hugging Face id, a Transformers folder, a run folder, or a .nemo, .safetensors or
      .ckpt file. --trust-code lets it name classes outside asrkit.

      example:
        asrkit finetune nvidia/parakeet-ctc-0.6b data.train=train.jsonl data.val=dev.jsonl run_dir=runs/tuned

      keys of fine-tuning:
        vocabulary               keep; extend, with new tokens; or replace, with a new tokenizer
        finetune.freeze          parts that do not learn, such as [encoder]
        finetune.lora_rank       with a rank, the encoder learns through LoRA alone
        finetune.add_head        a head that MODEL lacks: ctc, transducer or attention
        finetune.interpolate     weights at which to average the result with MODEL, against forgetting

      ${hydra.help.footer}
