# @package _global_
# CMU's AN4: 38 minutes of spelled names, numbers and commands.
defaults:
  - override /size: tiny
  - override /predictor: stateless

data:
  batch_duration: 24
  num_workers: 0
  augment:
    speeds: [0.86, 0.9, 0.94, 0.98, 1.02, 1.06, 1.1, 1.14, 1.18]
    gain_db: [-8, 8]
    join_share: 0.3

tokenizer:
  kind: word

model:
  features:
    mels: 40
    hop_seconds: 0.015
    dither: 0.0
    normalize: fixed
  augment:  # no masks: a letter that one hides cannot be guessed
    frequency_masks: 0
    time_masks: 0
    time_stretch: 0.16
    frequency_warp: 0.05
    frequency_gain: 0.23
  encoder:
    subsampling: 4
    feed_forward_factor: 2
    dropout: 0.05
    attention_dropout: 0.0
  transducer:
    predictor:
      dropout: 0.0
    joint:
      dropout: 0.0

loss:
  intermediate_ctc: 0.3
  consistency: 0.2

ema:
  decay: 0.995

optim:
  lr: 0.005
  weight_decay: 0.2

trainer:
  max_epochs: null
  max_steps: 3000
  val_check_interval: 600
