"""What all of asrkit's CUDA kernels share: NVRTC, the launcher, dropout and the self-test."""
