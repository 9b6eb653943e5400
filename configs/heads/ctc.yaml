# @package _global_
model:
  transducer: null

loss: {}
