# @package model.transducer.predictor
# An LSTM over all the tokens so far.
_target_: asrkit.nn.LstmPredictor
layers: 1  # of the LSTM
