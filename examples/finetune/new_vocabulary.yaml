# A new vocabulary. The heads learn it first, so that their early errors do not reach the encoder.
defaults:
  - finetune
  - _self_

vocabulary: replace

tokenizer:
  size: 256

finetune:
  freeze: [encoder]
  unfreeze_at_step: 300

trainer:
  max_epochs: 50
