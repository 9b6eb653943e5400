# @package _global_
# A Transformer decoder alone, as in NeMo's Canary.
model:
  transducer: null
  ctc: null
  attention:
    _target_: asrkit.nn.AttentionDecoder
    dim: ${model.encoder.dim}  # the decoder's width
    layers: 4  # its blocks
    heads: ${model.encoder.heads}  # of its attention
    feed_forward_factor: 4  # its feed-forward layers' width, over dim
    dropout: 0.1  # in its blocks
    attention_dropout: 0.0  # on its attention weights
    max_length: 1024  # tokens of a search, with the prompt's
  prompt:  # used if rows or keys give source_lang, target_lang or pnc; null ignores those fields
    format: canary2  # or canary

loss:
  label_smoothing: 0.1  # the target's probability that is spread over the other tokens
  mask_prompt: true  # false has the decoder predict the prompt's tokens too, as NeMo does
