# @package model.features
# The model takes stored features, lhotse's or Kaldi's, and no audio.
_target_: asrkit.nn.PrecomputedFeatures
width: null  # values in a frame; null is that of data.train
frame_shift: null  # in seconds; null is that of data.train
normalize: true  # each dimension over its utterance; or fixed, by constants; or false
projection: auto  # a learned linear layer's width, or null; auto is 80 for frames wider than 160
