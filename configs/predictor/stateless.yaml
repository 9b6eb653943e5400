# @package model.transducer.predictor
# It sees only the last tokens. NeMo's and Transformers' formats cannot hold it.
_target_: asrkit.nn.StatelessPredictor
context: 2  # tokens
