# A published 0.6B model learns a small domain on a CPU: LoRA on the upper half of its 24 blocks.
defaults:
  - finetune
  - _self_

finetune:
  lora_rank: 16
  lora_layers: ["encoder.blocks.1[2-9]", "encoder.blocks.2?"]  # no gradient passes below these
  freeze: [ctc]  # which would learn that most words no longer occur
  interpolate: [0.75, 0.5]

model:
  augment: null  # no utterance is seen twice

optim:
  lr: 5.0e-4

data:
  batch_duration: 10  # small, for many steps from little audio

speed:
  activation_checkpointing: false  # such batches need little memory

trainer:
  max_epochs: null
  max_steps: 160
