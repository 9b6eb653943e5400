name: cosine
warmup: 0.1  # steps, or below 1 a share of the run
floor: 0.01  # the share of optim.lr at which it ends
