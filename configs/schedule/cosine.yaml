# After warm-up, half a cosine down to the floor.
name: cosine
warmup: 0.1  # steps, or below 1 a fraction of the run
floor: 0.01  # the fraction of optim.lr at which it ends
