# A config of your own starts from asrkit's and says only what differs:
#   asrkit train --config-dir examples/own_config --config-name char_ctc \
#       data.train=train.jsonl data.val=dev.jsonl run_dir=runs/char-ctc
defaults:
  - train
  - override size: tiny
  - override encoder: conformer
  - override heads: ctc
  - _self_

tokenizer:
  kind: char

data:
  batch_duration: 40
