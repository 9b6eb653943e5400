# The keys of `asrkit evaluate`, beside those of inference.yaml and score.yaml.
defaults:
  - inference
  - score
  - _self_
