# The keys that say how DATA is read, which every command that takes DATA has.
data:
  channels: average  # or a channel's number, from 0; or split, for an utterance a channel
  text_field: null  # the key or column of the transcript; null looks for the usual names
  audio_field: null  # and that of the audio
  allow_commands: false  # run the Kaldi pipes and lhotse commands that the data names
  allow_urls: false  # fetch the URLs that the data names, outside the store that it lies in
  cache_size: 50  # GB, of each node's cache of shards that are fetched or unpacked
  cache_dir: null  # a disk of the node's own; null is $ASRKIT_CACHE, or else the temporary folder
