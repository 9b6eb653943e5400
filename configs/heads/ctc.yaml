# @package _global_
model:
  transducer: null

loss:
  ctc_backend: auto  # or cuda or torch
  intermediate_ctc: 0.0  # InterCTC: the fraction of the CTC loss on the middle block's output
  consistency: 0.0  # CR-CTC, such as 0.2: each batch runs twice, and the two CTC outputs must agree
