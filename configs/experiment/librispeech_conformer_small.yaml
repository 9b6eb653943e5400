# @package _global_
# A small Conformer for LibriSpeech's 960 hours, on eight GPUs.
defaults:
  - /librispeech
  - override /size: small
  - override /encoder: conformer
  - override /schedule: noam
  - override /optim: adamw

model:
  transducer:
    predictor:
      dropout: 0.1
    joint:
      dropout: 0.1

optim:
  lr: 0.0038  # the peak of a Noam factor of 5
  weight_decay: 0.0

schedule:
  warmup: 10000

trainer:
  max_epochs: 1000
