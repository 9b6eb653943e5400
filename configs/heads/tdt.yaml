# @package _global_
# A token-and-duration transducer (TDT) alone.
defaults:
  - transducer
  - _self_

model:
  transducer:
    joint:
      durations: [0, 1, 2, 3, 4]  # in frames; with them, the transducer is a TDT

loss:
  sigma: 0.02  # the cost of each arc, which favours long durations
  omega: 0.1  # the probability that a step uses the plain transducer loss
