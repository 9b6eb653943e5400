# @package _global_
loss:
  ctc_weight: 0.3  # the transducer has the rest
  fastemit: 0.0  # above 0 rewards emitting early
  clamp: null  # bounds each element of the logits' gradient
  backend: auto  # or cuda, numba or torch
