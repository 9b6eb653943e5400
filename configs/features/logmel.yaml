# @package model.features
# The model takes audio, and computes its own log-mel filterbanks.
_target_: asrkit.nn.LogMel
sample_rate: 16000  # audio is resampled to this
mels: 80  # bands
window_seconds: 0.025  # of the Hann window
hop_seconds: 0.01  # between two frames
preemphasis: 0.97  # 0 turns it off
dither: 0.00001  # the deviation of the noise that training adds
normalize: true  # each dimension over its utterance; or fixed, by constants; or false
