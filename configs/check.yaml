# The keys of `asrkit check`.
data:
  min_duration: 0.1  # training drops utterances outside these seconds
  max_duration: 30
  num_workers: null  # one a core
  allow_commands: false
  channels: average  # or a channel's number, from 0; or split, for an utterance a channel
  keep_empty_text: false  # rows with no text, such as noise, are no fault
