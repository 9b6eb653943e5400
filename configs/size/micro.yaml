# @package model
# About 0.4M parameters: for a few dozen words.
encoder:
  dim: 80
  layers: 3
  heads: 4
  feed_forward_factor: 2
  subsampling_channels: 48
transducer:
  predictor:
    dim: 32
  joint:
    dim: 64
