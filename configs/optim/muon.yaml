# Muon for the encoder's matrices, and AdamW for the rest.
name: muon
lr: 0.002  # the peak
betas: [0.9, 0.98]  # the first is Muon's momentum too
eps: 1.0e-8  # added to the denominator
weight_decay: 0.1  # of matrices and kernels, and not of biases and norms
