# @package _global_
# An RNN-T alone.
model:
  ctc: null

loss:
  fastemit: 0.0  # above 0 rewards emitting early
  clamp: null  # bounds each element of the logits' gradient
  backend: auto  # or cuda, numba or torch
  prune: null  # such as 5: the transducer loss sums over so many states a frame
