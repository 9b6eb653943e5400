# @package model.features
# The model takes audio, and computes its own log-mel filterbanks.
_target_: asrkit.nn.LogMel
sample_rate: 16000  # audio is resampled to this
mels: 80
window_seconds: 0.025
hop_seconds: 0.01
preemphasis: 0.97
dither: 0.00001
normalize: true  # each band over its utterance; or fixed, by constants; or false
