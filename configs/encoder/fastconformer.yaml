# @package model.encoder
# One frame every 80 ms.
subsampling: 8
separable_subsampling: true
kernel: 9
