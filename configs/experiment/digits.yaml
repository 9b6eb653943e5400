# @package _global_
# Strings of spoken digits at 8 kHz: about 20 minutes of speech, a few minutes on two cores.
defaults:
  - override /size: micro

data:
  batch_duration: 28
  num_workers: 0
  augment:  # mostly faster, since the shortest words are the hardest
    speeds: [0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.12, 1.16, 1.2, 1.24, 1.28, 1.32]

tokenizer:  # the words and the space: CTC cannot misspell, and a repeated word is no repeated token
  size: 12
  pieces: [zero, one, two, three, four, five, six, seven, eight, nine]

model:
  features:
    sample_rate: 8000
    mels: 24
    hop_seconds: 0.015
    preemphasis: 0.7
    dither: 0.0
    normalize: fixed
  augment:
    frequency_width: 5
    time_masks: 10
    time_width: 0.02
  encoder:
    subsampling: 4
    kernel: 15
    convolution_norm: layer
    dropout: 0.15
    attention_dropout: 0.0

optim:
  lr: 0.0026
  weight_decay: 0.1

trainer:
  max_epochs: null
  max_steps: 2200
  val_check_interval: 100
