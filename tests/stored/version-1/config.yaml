run_dir: /run
seed: 0
data:
  train: /corpus/dev.jsonl
  val: /corpus/copy/dev.jsonl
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
tokenizer:
  path: null
  kind: bpe
  size: 40
  pieces: []
model:
  features:
    _target_: asrkit.nn.LogMel
    sample_rate: 16000
    mels: 16
    window_seconds: 0.025
    hop_seconds: 0.01
    preemphasis: 0.97
    dither: 1.0e-05
    normalize: true
  augment:
    _target_: asrkit.nn.SpecAugment
    frequency_masks: 2
    frequency_width: 3
    time_masks: 10
    time_width: 0.05
  encoder:
    _target_: asrkit.nn.ConformerEncoder
    feed_forward_factor: 4
    convolution_norm: batch
    scale_input: true
    bias: true
    dropout: 0.1
    attention_dropout: 0.1
    dim: 16
    layers: 1
    heads: 2
    subsampling_channels: 4
    subsampling: 8
    separable_subsampling: true
    kernel: 9
  transducer:
    predictor:
      _target_: asrkit.nn.LstmPredictor
      layers: 1
      dropout: 0.2
      dim: 8
    joint:
      _target_: asrkit.nn.Joint
      activation: relu
      dropout: 0.2
      durations: null
      dim: 16
  ctc:
    _target_: asrkit.nn.CtcHead
checkpoint:
  every_n_steps: 1000
  keep_best: 3
  accept_changed_data: false
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32
  max_epochs: null
  max_steps: 3
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: norm
  check_val_every_n_epoch: 1
  val_check_interval: null
  limit_train_batches: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_progress_bar: true
  deterministic: null
  benchmark: null
  detect_anomaly: false
loss:
  ctc_weight: 0.3
  fastemit: 0.0
  clamp: null
  backend: torch
optim:
  name: adamw
  lr: 0.002
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.01
schedule:
  name: cosine
  warmup: 0.1
  floor: 0.01
