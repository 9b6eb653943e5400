# The keys of `asrkit evaluate`, beside those of inference.yaml.
defaults:
  - inference
  - _self_

scoring:  # with either, a second set of figures is of both sides normalised
  normalize: []  # any of [unicode,english,case,punctuation]
  substitutions: null  # a file of lines such as `mr => mister`
