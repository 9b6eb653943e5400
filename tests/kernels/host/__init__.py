"""The CUDA kernels built for the CPU, so that they run without a GPU."""
