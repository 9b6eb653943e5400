# @package model
# About 1M parameters: trains on a CPU.
encoder:
  dim: 96
  layers: 4
  heads: 4
  subsampling_channels: 32
transducer:
  predictor:
    dim: 96
  joint:
    dim: 96
