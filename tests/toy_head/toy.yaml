# @package _global_
model:
  transducer: null
  toy:
    bias: true

loss:
  toy_weight: 0.2
