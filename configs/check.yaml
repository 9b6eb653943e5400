# The keys of `asrkit check`, beside those of reading.yaml.
defaults:
  - _self_
  - reading
  - features: null  # precomputed checks stored features in place of audio

data:
  min_duration: 0.1  # training drops utterances outside these seconds
  max_duration: 30
  num_workers: null  # one a core
  keep_empty_text: false  # rows with no text, such as noise, are no fault
