# A CTC model of characters, which learns a few hours of natural speech in minutes on a CPU.
defaults:
  - train
  - override size: tiny
  - override heads: ctc
  - override experiment: plain  # no key follows the corpus
  - _self_

tokenizer:
  kind: char

data:
  batch_duration: 24
  num_workers: 0

model:
  features:
    mels: 40
    hop_seconds: 0.011  # with the subsampling, 23 frames a second: room for fast speech
    dither: 0.0
  augment:  # so short a run needs no masks
    frequency_masks: 0
    time_masks: 0
    frequency_warp: 0.05
    frequency_gain: 0.2
  encoder:
    subsampling: 4
    feed_forward_factor: 2
    dropout: 0.0
    attention_dropout: 0.0

loss:
  intermediate_ctc: 0.3

optim:
  lr: 0.004

schedule:
  warmup: 0.04

trainer:
  max_epochs: null
  max_steps: 5000
  val_check_interval: 1000
