# @package _global_
# Spoken digits, written in English or German, with or without punctuation, as a prompt asks.
defaults:
  - override /size: micro
  - override /heads: attention_ctc

data:
  batch_duration: 20
  num_workers: 0
  augment:
    speeds: [0.88, 0.94, 1.0, 1.06, 1.12, 1.18, 1.24, 1.3]
    gain_db: [-8, 8]
    join_share: 0.1  # more would teach it full stops inside an utterance

model:
  features:
    sample_rate: 8000
    mels: 24
    hop_seconds: 0.015
    preemphasis: 0.7
    dither: 0.0
    normalize: fixed
  augment:
    frequency_masks: 0
    time_masks: 6
    time_width: 0.02
    time_stretch: 0.28
    frequency_warp: 0.03
    frequency_gain: 0.23
  encoder:
    subsampling: 4
    dropout: 0.05
    attention_dropout: 0.0
  attention:
    layers: 2
    feed_forward_factor: 2

loss:
  intermediate_ctc: 0.3

ema:
  decay: 0.995

optim:
  lr: 0.006
  weight_decay: 0.15

trainer:
  max_epochs: null
  max_steps: 4500
  val_check_interval: 1500
