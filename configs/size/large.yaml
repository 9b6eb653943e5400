# @package model
# About 115M parameters.
encoder:
  dim: 512
  layers: 17
  heads: 8
  subsampling_channels: 256
transducer:
  predictor:
    dim: 640
  joint:
    dim: 640
