# NovoGrad, which keeps half of AdamW's state.
name: novograd
lr: 0.01  # the peak
betas: [0.95, 0.5]
eps: 1.0e-8
weight_decay: 0.001
