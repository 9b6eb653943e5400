# The keys of `asrkit shard`, beside those of reading.yaml.
defaults:
  - _self_
  - reading

data:
  shard_size: 1000  # utterances
