# @package model
# About 1M parameters: trains on a CPU.
encoder:
  dim: 96  # the width
  layers: 4  # Conformer blocks
  heads: 4  # of the attention
  subsampling_channels: 32  # of the subsampler's convolutions; null is as many as dim
transducer:
  predictor:
    dim: 96  # its width
  joint:
    dim: 96  # its width
