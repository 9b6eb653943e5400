# @package model.encoder
# One frame every 40 ms: slower, but with room for twice as many tokens.
subsampling: 4
separable_subsampling: false
subsampling_channels: null  # of the subsampler's convolutions; null is as many as dim
kernel: 31
