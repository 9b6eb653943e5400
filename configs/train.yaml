# The keys of `asrkit train`, beside those of run.yaml. Each group is a folder; later ones win.
# Without an experiment, some that are not given follow the corpus: see docs/defaults.md.
defaults:
  - run
  - features: logmel
  - _self_
  - size: small
  - encoder: fastconformer
  - predictor: lstm
  - heads: hybrid
  - optim: muon
  - schedule: cosine
  - logger: null
  - experiment: null

model:
  augment:  # SpecAugment grows to these values during warm-up; null turns it off
    _target_: asrkit.nn.SpecAugment
    frequency_masks: 2  # in each utterance
    frequency_width: 15  # the widest, in mels
    time_masks: 2  # in each utterance
    time_width: 0.05  # the longest, as a fraction of the utterance
    time_stretch: 0.0  # such as 0.15: a batch is up to 1.15 times as fast, or as slow
    frequency_warp: 0.0  # such as 0.05: the spectrum moves by about that fraction of the bands
    frequency_gain: 0.0  # such as 0.2: the height of smooth ripples across the bands
  encoder:  # `size` and `encoder` add its other keys
    _target_: asrkit.nn.ConformerEncoder
    feed_forward_factor: 4  # the feed-forward layers' width, over dim
    convolution_norm: batch  # or layer
    scale_input: true  # by the square root of dim, as NeMo's xscaling
    bias: true  # in the blocks' linear layers and convolutions
    dropout: 0.1  # in the blocks and on their input
    attention_dropout: 0.1  # on the attention weights
    stochastic_depth: 0.0  # the probability that a batch skips the last block; less for earlier ones
  transducer:
    predictor:  # `predictor` and `size` add its other keys
      dropout: 0.2  # on its output
    joint:
      _target_: asrkit.nn.Joint
      activation: relu  # relu, tanh or sigmoid
      dropout: 0.2  # on its output
      durations: null  # heads=tdt and heads=tdt_ctc set them
  ctc:
    _target_: asrkit.nn.CtcHead

hydra:
  job:
    name: train
  help:
    template: |
      usage: asrkit train [GROUP=CHOICE...] data.train=DATA data.val=DATA run_dir=DIR [KEY=VALUE...]

      Train a model from scratch. Defaults follow the corpus. The same command resumes the run.

      example:
        asrkit train size=tiny data.train=train.jsonl data.val=dev.jsonl run_dir=runs/first

      keys of the model:
        experiment=              a whole recipe: an4, digits, librispeech_fastconformer_small, ...
        size=                    micro, tiny, small, medium or large
        encoder=                 fastconformer, conformer, streaming (cache-aware) or own
        heads=                   hybrid (RNN-T and CTC), transducer (RNN-T), ctc, tdt, tdt_ctc,
                                 attention (a Transformer decoder) or attention_ctc
        features=                logmel, or precomputed for stored features in place of audio
        tokenizer.size           of a new SentencePiece model; or tokenizer.path, tokenizer.lexicon
        loss.intermediate_ctc    the weight of InterCTC; loss.consistency is that of CR-CTC
        loss.otc                 true for OTC in CTC's place, where the text is flawed
        model.augment            SpecAugment's keys; null turns it off

      ${hydra.help.footer}
