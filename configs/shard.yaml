# The keys of `asrkit shard`.
data:
  shard_size: 1000  # utterances
  allow_commands: false
  channels: average  # or a channel's number, from 0; or split, for an utterance a channel
