# @package _global_
model:
  ctc: null

loss:
  fastemit: 0.0  # above 0 rewards emitting early
  clamp: null  # bounds each element of the logits' gradient
  backend: auto  # or cuda, numba or torch
