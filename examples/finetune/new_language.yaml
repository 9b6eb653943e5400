# A published model learns a new language and keeps its old one. It is proven with Parakeet CTC.
# Give data.train and data.val as [new language,old language], and data.weights=[2,1].
defaults:
  - finetune
  - _self_

vocabulary: extend  # the old pieces keep their weights

finetune:
  new_pieces: 32  # few, so that each is heard often; but CTC needs a frame for each token
  token_lr: 0.004
  lora_rank: 32
  encoder_lr_factor: 5
  interpolate: []  # a mix with the pretrained model would only weaken the new tokens

optim:
  lr: 1.0e-4  # that of the old tokens

data:
  batch_duration: 12
  augment:
    speeds: [0.9, 1.0, 1.1]

model:
  augment:  # masks would teach it to guess from few texts
    frequency_masks: 0
    time_masks: 0
    frequency_warp: 0.05
    frequency_gain: 0.2

speed:
  activation_checkpointing: false  # such batches need little memory
