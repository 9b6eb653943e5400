"""The back end for NVIDIA GPUs: CUDA C that NVRTC compiles at start-up."""
