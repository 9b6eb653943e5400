# The keys of `asrkit shard`.
data:
  shard_size: 1000  # utterances
  allow_commands: false
