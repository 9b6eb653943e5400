# @package _global_
# Strings of spoken digits at 8 kHz: about 20 minutes of speech, a few minutes on two cores.
defaults:
  - override /size: tiny

data:
  batch_duration: 40
  num_workers: 0

tokenizer:
  size: 32

model:
  features:
    sample_rate: 8000
    mels: 40
  augment:
    frequency_width: 8
    time_masks: 4
  encoder:
    attention_dropout: 0.0

optim:
  lr: 0.003

trainer:
  max_epochs: null
  max_steps: 2000
  val_check_interval: 200
