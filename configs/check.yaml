# The keys of `asrkit check`, beside those of reading.yaml.
defaults:
  - _self_
  - reading
  - features: null  # precomputed checks stored features in place of audio

data:
  min_duration: 0.1  # training drops shorter utterances; in seconds
  max_duration: 30  # and longer ones
  num_workers: null  # one a core
  keep_empty_text: false  # rows with no text, such as noise, are no fault

filter:  # rows outside these bounds are dropped and counted, and are no fault
  min_confidence: null  # from 0 to 1; `transcribe --format manifest` and `evaluate -o` add it
  max_wer: null  # a fraction, such as 0.2; they add it to rows that have a reference
  max_cer: null  # likewise, for a script without spaces
  min_chars_per_second: null  # the speaking rate: the text's length, with spaces, over the duration
  max_chars_per_second: null  # likewise
