# The keys of `asrkit lm`: those of reading.yaml that bear on the text.
data:
  text_field: null
  audio_field: null
  allow_commands: false
  allow_urls: false
