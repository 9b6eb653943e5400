# @package _global_
# A large Conformer for LibriSpeech's 960 hours, on eight GPUs.
defaults:
  - /librispeech
  - override /size: large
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
  lr: 0.0022  # the peak of a Noam factor of 5

schedule:
  warmup: 10000

trainer:
  max_epochs: 1000
