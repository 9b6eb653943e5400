# After warm-up, the inverse square root of the step.
name: noam
warmup: 0.1  # steps, or below 1 a fraction of the run
