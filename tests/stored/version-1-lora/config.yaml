run_dir: /tmp/stored/run
seed: 0
data:
  train: /tmp/stored/corpus/dev.jsonl
  val: /tmp/stored/corpus/copy/dev.jsonl
  weights: null
  temperature: 1.0
  allow_commands: false
  batch_duration: 12
  batch_tokens: null
  buckets: 30
  min_duration: 0.1
  max_duration: 30
  max_unreadable_share: 0.2
  num_workers: 0
  augment:
    speeds:
    - 1.0
    gain_db:
    - 0
    - 0
    noise: null
    noise_share: 0.5
    noise_snr_db:
    - 5
    - 20
    reverb: null
    reverb_share: 0.3
    join_share: 0.0
tokenizer:
  path: null
  kind: bpe
  size: 256
  pieces: []
checkpoint:
  every_n_steps: 1000
  keep_best: 3
  accept_changed_data: false
ema:
  decay: 0.5
speed:
  compile: false
  activation_checkpointing: false
monitor:
  stall_seconds: 600
  max_bad_steps: 20
  train_wer_every_n_steps: 100
trainer:
  accelerator: cpu
  devices: auto
  num_nodes: auto
  sync_batchnorm: false
  precision: 32
  max_epochs: null
  max_steps: 6
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: norm
  check_val_every_n_epoch: 1
  val_check_interval: 3
  limit_train_batches: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_progress_bar: true
  deterministic: null
  benchmark: null
  detect_anomaly: false
optim:
  name: adamw
  lr: auto
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.01
schedule:
  name: cosine
  warmup: 0.1
  floor: 0.01
vocabulary: keep
finetune:
  model: /tmp/stored/base.safetensors
  trust_code: false
  max_unknown_share: 0.005
  new_pieces: 64
  add_head: null
  reset: []
  freeze: []
  unfreeze_at_step: null
  encoder_lr_factor: 1.0
  lora_rank: 2
  lora_alpha: null
  lora_layers:
  - encoder.blocks
model:
  features:
    dither: null
  augment:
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
loss:
  ctc_weight: 0.3
  fastemit: 0.0
  clamp: null
  backend: torch
  prune: null
  intermediate_ctc: 0.0
  consistency: 0.0
  sigma: null
  omega: null
