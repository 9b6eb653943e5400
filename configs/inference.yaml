# The keys of `asrkit transcribe`, `evaluate` and `align`, beside those of reading.yaml.
defaults:
  - _self_
  - reading
  - features: null  # MODEL decides, and a choice here must agree

data:
  batch_duration: 200  # padded seconds of audio in a batch
  num_workers: 0  # processes that load audio

decoding:
  head: null  # transducer, attention or ctc; null is the one that validated best, or the first
  beam: null  # null is 1, which is greedy; or 16 for a model of phones
  nbest: 1  # texts for each utterance, in jsonl
  window: null  # the longest piece of long audio, in seconds; null is what the model trained on
  agc: true  # automatic gain control, for a speaker who is far quieter than another
  lm: null  # an ARPA file over the model's pieces or its lexicon's words, as `asrkit lm` writes
  lm_weight: 0.3  # of the LM's log-probabilities
  token_bonus: 1.0  # added to each token's log-probability under the LM
  boost: null  # a file with a word or a phrase on each line
  boost_weight: 0.7  # for each token of a phrase
  rescore: false  # rank CTC's beam again with the attention head
  rescore_weight: 0.5  # of CTC's score, which is added to the attention head's
  cuda_graphs: false  # for greedy transducer search on a GPU
  stream: false  # chunk by chunk, with a model that was trained for it
  # In frames, one of those that it was trained with; null is the first. For Parakeet Unified it
  # is [left,chunk,right], and null is full attention.
  lookahead: null
  # The language of the speech, such as en. This and the rest are the prompt, for a model that
  # takes one. A row's own fields come first, and null is the model's.
  source_lang: null
  target_lang: null  # that of the text; another than source_lang asks for a translation
  pnc: null  # punctuation and capitals, yes or no
  task: null  # asr or ast, in the format canary; the languages imply it
  itn: null  # this and the rest are of the format canary2; inverse text normalisation, yes or no
  timestamp: null  # yes or no
  diarize: null  # yes or no
  emotion: null  # such as neutral
  decodercontext: null  # the text that came before the utterance

trainer:
  accelerator: auto  # a GPU where there is one; or cpu, gpu
  devices: auto  # ranks that share the batches: a count, or GPUs as [0,2]; auto is 1
  num_nodes: auto  # auto is what srun or torchrun started
  precision: 32  # or int8 (the fastest on a CPU), bf16-true, bf16-mixed, 16-mixed, auto
  tf32: true  # on a GPU, for what stays in float32, except the features
