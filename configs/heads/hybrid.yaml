# @package _global_
# An RNN-T and a CTC head on one encoder.
loss:
  ctc_weight: 0.3  # CTC's part of the loss; the other head has the rest
  fastemit: 0.0  # above 0 rewards emitting early
  clamp: null  # bounds each element of the logits' gradient
  backend: auto  # or cuda, numba or torch
  prune: null  # such as 5: the transducer loss sums over so many states a frame
  ctc_backend: auto  # or cuda or torch
  intermediate_ctc: 0.0  # InterCTC: the fraction of the CTC loss on the middle block's output
  consistency: 0.0  # CR-CTC, such as 0.2: each batch runs twice, and the two CTC outputs must agree
  otc: false  # OTC in CTC's place, for transcripts with wrong, missing or extra words
  bypass_weight: auto  # of OTC's arcs: auto follows the vocabulary's size, and null leaves them out
  self_loop_weight: auto  # likewise
  bypass_decay: 0.8  # the share of that weight which is left at the end of the run
  self_loop_decay: 1.0  # likewise
