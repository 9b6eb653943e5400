# @package _global_
# What the LibriSpeech recipes share. The values are those of NeMo's example configs for these
# models, which are for about 2,000 utterances a step: here 8 GPUs x 800 s x 4 batches.
data:
  batch_duration: 800
  num_workers: 4

tokenizer:
  kind: unigram
  size: 1024

model:
  augment:
    frequency_width: 27
    time_masks: 10

optim:
  weight_decay: 0.001

trainer:
  precision: bf16-mixed
  accumulate_grad_batches: 4
  gradient_clip_val: null
