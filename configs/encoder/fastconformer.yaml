# @package model.encoder
# One frame every 80 ms.
subsampling: 8  # feature frames in an encoder frame
separable_subsampling: true  # depthwise convolutions after the first
kernel: 9  # of the convolution module, in frames
