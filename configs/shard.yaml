# The keys of `asrkit shard`, beside those of reading.yaml.
defaults:
  - _self_
  - reading
  - features: null  # precomputed writes stored features in place of audio

data:
  shard_size: 1000  # utterances
