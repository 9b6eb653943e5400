# @package model
# About 13M parameters.
encoder:
  dim: 176
  layers: 16
  heads: 4
  subsampling_channels: 176
transducer:
  predictor:
    dim: 320
  joint:
    dim: 320
