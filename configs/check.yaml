# The keys of `asrkit check`.
data:
  min_duration: 0.1  # training drops utterances outside these seconds
  max_duration: 30
  num_workers: null  # one a core
  allow_commands: false
