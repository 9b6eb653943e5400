# @package model
# A FastConformer that can be fed audio as it arrives.
features:
  normalize: fixed
encoder:
  subsampling: 8
  separable_subsampling: true
  kernel: 9
  causal_subsampling: true  # the subsampler does not look ahead
  convolution_lookahead: 0  # in frames
  convolution_norm: layer
  chunked: true  # attention sees whole chunks
  # Frames of 80 ms, as [back, ahead]. Each batch draws one, and decoding.lookahead chooses.
  contexts: [[70, 13], [70, 6], [70, 1], [70, 0]]
