# @package model
# About 30M parameters.
encoder:
  dim: 256
  layers: 16
  heads: 4
  subsampling_channels: 256
transducer:
  predictor:
    dim: 640
  joint:
    dim: 640
