"""The encoder in training on an NVIDIA GPU, with what lies between matrix products fused."""
