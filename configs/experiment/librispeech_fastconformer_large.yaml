# @package _global_
# A large FastConformer for LibriSpeech's 960 hours, on eight GPUs.
defaults:
  - /librispeech
  - override /size: large
  - override /encoder: fastconformer
  - override /optim: adamw

optim:
  lr: 0.005

schedule:
  warmup: 15000
  floor: 0.1

trainer:
  max_epochs: 500
