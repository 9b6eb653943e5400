# The keys that `asrkit train` and `asrkit finetune` share, beside those of reading.yaml.
defaults:
  - _self_
  - reading

run_dir: ???  # the folder in which the run lives
seed: 0  # the one seed

data:
  train: ???  # one DATA, or several as [a,b]
  val: ???  # likewise; the best model is picked on these
  weights: null  # each training corpus's fraction of an epoch's audio, as [3,1]; null goes by size
  temperature: 1.0  # without weights, fractions go by size^(1/temperature)
  keep_empty_text: false  # train on rows with no text, such as noise, towards an empty output
  normalize: []  # for the training targets: any of [unicode,english,case,punctuation]
  batch_duration: 120  # padded seconds of audio in a batch; auto finds the largest that fits
  batch_tokens: null  # padded tokens in a batch; null is 25 for each of those seconds
  buckets: 30  # of utterances alike in length; a small corpus uses fewer
  min_duration: 0.1  # training drops shorter utterances; in seconds
  max_duration: 30  # and longer ones
  max_unreadable_share: 0.2  # of the utterances; past it, the run stops
  num_workers: 1  # processes that load audio
  augment:  # drawn anew for each utterance in each epoch
    speeds: [1.0]  # one of these, such as [0.9,1.0,1.1]
    gain_db: [0, 0]  # a gain in this range
    noise: null  # a folder of audio, or DATA
    noise_share: 0.5  # the fraction of the utterances that get noise
    noise_snr_db: [5, 20]  # an SNR in this range
    reverb: null  # a folder of room impulse responses, or DATA
    reverb_share: 0.3  # the fraction of the utterances that are reverberated
    join_share: 0.0  # the fraction of the utterances to which another is appended

tokenizer:
  path: null  # a SentencePiece .model file; null trains one on data.train
  kind: bpe  # bpe, unigram, char, or word for a small closed set of words
  size: 256  # pieces; a small text gives fewer
  pieces: []  # each is one token wherever it occurs, as tags such as [noise] are; or [<unk>]
  aggregate: false  # one such tokenizer for each language, by the rows' target_lang or lang
  max_unknown_share: 0.005  # with path: of the text's characters; past it, the run does not start
  lexicon: null  # phones in place of pieces: a lexicon.txt, or a Kaldi or icefall lang folder
  silence: auto  # with lexicon, the phone that may come between words; auto is its own; or null

decoding:  # the prompt's fields, for rows of data.train and data.val that do not give their own
  source_lang: null  # the language of the speech, such as en
  target_lang: null  # that of the text
  pnc: null  # yes or no: punctuation and capitals
  task: null  # asr or ast, in the layout canary
  itn: null  # inverse text normalisation, yes or no; this and the rest are of the layout canary2
  timestamp: null  # yes or no
  diarize: null  # yes or no
  emotion: null  # such as neutral
  decodercontext: null  # the text that came before the utterance

scoring:  # for both sides of the WER in validation, by which the best model is picked
  # Any of [unicode,english,case,punctuation]. auto is [case,punctuation] if the references plainly
  # differ in those from the training targets, or from a pretrained model's hypotheses.
  normalize: auto
  substitutions: null  # a file of lines such as `mr => mister`

checkpoint:
  every_n_steps: 1000  # last.ckpt is also written after each validation
  keep_best: 3  # models in top/
  accept_changed_data: false  # resume a run although its manifests have been edited

ema:
  decay: null  # such as 0.999: an EMA of the weights is what is validated and saved

speed:
  kernels: auto  # the encoder's CUDA kernels, if they agree and are faster; true does not time them
  compile: false  # torch.compile for the encoder; without a C++ compiler it is left out
  activation_checkpointing: false  # recomputes each block, for less memory

monitor:
  stall_seconds: 600  # so long without a finished batch ends the job; null never does
  max_bad_steps: 20  # in a row that are skipped for a loss or gradient that is not finite
  train_wer_every_n_steps: 100  # decodes one training batch; null never does

trainer:  # Lightning's names
  accelerator: auto  # a GPU where there is one; or cpu, gpu
  devices: auto  # on each node: a count, -1 for all GPUs, or [0,2]; auto is 1, or what srun started
  num_nodes: auto  # auto is what srun or torchrun started
  sync_batchnorm: false  # true is refused, since torch's would count padded frames
  precision: auto  # bf16-mixed on a GPU that has it, 16-mixed on an older one, and otherwise 32
  tf32: true  # on a GPU, for what stays in float32, except the features and the lattice
  max_epochs: 100  # the run's length
  max_steps: null  # in its place; given alone, either replaces the other
  max_time: null  # DD:HH:MM:SS; alone, the run's length; beside another, a limit of this command
  accumulate_grad_batches: 1  # batches in a step
  gradient_clip_val: 1.0  # null does not clip
  gradient_clip_algorithm: norm  # or value
  check_val_every_n_epoch: 1  # epochs between validations
  val_check_interval: null  # a fraction of an epoch, or batches counted across epochs
  limit_train_batches: null  # a count or a fraction, in each epoch
  limit_val_batches: null  # likewise; 0 does not validate
  num_sanity_val_steps: 0  # validation batches before the first step
  log_every_n_steps: 10  # steps between the rows of metrics.csv
  enable_progress_bar: true  # outside a terminal, a line every 30 s
  deterministic: null  # true makes a run on a GPU repeat bit for bit
  benchmark: null  # cuDNN's search for the fastest algorithms
  detect_anomaly: false  # names the operator that made a NaN
  fast_dev_run: false  # true or a count: train and validate on so many batches, and keep nothing
  overfit_batches: 0  # a count or a fraction: every epoch is the same first batches
  profiler: null  # simple, advanced or pytorch; its report goes to run_dir
  # Lightning's or your own, as [{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/wer}]
  callbacks: null
  logger: null  # in the same form; logger=wandb and logger=mlflow are short for two of them

hydra:
  job:
    chdir: false
  help:
    footer: |-  # the end of both commands' --help
      keys of both train and finetune:
        data.train, data.val     a NeMo or lhotse manifest, a Shar or Kaldi folder, a table,
                                 Parquet, WebDataset shards or NeMo's input_cfg, on disk or at a
                                 URL; several as [a,b]
        data.batch_duration      the batch size, in padded seconds of audio per device; or auto
        data.num_workers         loader processes per device
        decoding.source_lang     with target_lang and pnc, the prompt of rows that give none
        optim=, schedule=        adamw, muon or novograd; cosine, noam or wsd
        optim.lr                 the peak learning rate
        schedule.warmup          in steps, or below 1 a fraction of the run
        optim._target_           any optimiser, with its arguments as optim.KEY: torch.optim.SGD
        schedule._target_        any learning-rate scheduler, with its arguments as schedule.KEY
        trainer.max_epochs       the run's length; or max_steps, or max_time as DD:HH:MM:SS
        trainer.devices          per node: a count, -1 for all GPUs, or [0,2]
        trainer.precision        auto, 32, bf16-mixed or 16-mixed
        logger=wandb|mlflow      log there too, beside metrics.csv and TensorBoard
        trainer.logger           any Lightning loggers, as a list of _target_ sections
        trainer.callbacks        any Lightning callbacks, likewise:
          'trainer.callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/wer}]'
        trainer.fast_dev_run     true tries one batch of training and of validation
        trainer.overfit_batches  train on the same few batches, to see that the model can learn
        trainer.profiler         simple, advanced or pytorch

      --cfg job prints every key with its value. --multirun sweeps: optim.lr=1e-3,2e-3.
      --config-dir and --config-name take a config of your own; --hydra-help lists other flags.
