# @package _global_
# A small FastConformer for LibriSpeech's 960 hours, on eight GPUs.
defaults:
  - /librispeech
  - override /size: small
  - override /encoder: fastconformer
  - override /optim: adamw

model:
  encoder:
    subsampling_channels: 256

optim:
  lr: 0.005
  weight_decay: 0.0

schedule:
  warmup: 15000
  floor: 0.1

trainer:
  max_epochs: 500
