# AdamW for all parameters.
name: adamw
lr: 0.002  # the peak
betas: [0.9, 0.98]
eps: 1.0e-8
weight_decay: 0.01
