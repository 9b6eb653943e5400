# Warm-up, a stable stretch at the peak, and a linear decay.
name: wsd
warmup: 0.1  # steps, or below 1 a fraction of the run
decay_share: 0.2  # of the run
floor: 0.01  # the fraction of optim.lr at which it ends
