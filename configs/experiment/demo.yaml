# @package _global_
# What `asrkit demo` trains: short synthetic commands, about a minute on two cores.
defaults:
  - override /size: micro

data:
  batch_duration: 24
  num_workers: 0

tokenizer:
  size: 56

model:
  features:
    mels: 40
  augment:
    frequency_width: 10
  encoder:
    subsampling_channels: 24
    attention_dropout: 0.0

optim:
  lr: 0.004

trainer:
  max_epochs: null
  max_steps: 600
  val_check_interval: 150
