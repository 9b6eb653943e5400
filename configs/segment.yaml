# The keys of `asrkit segment`, beside those of inference.yaml.
defaults:
  - inference
  - _self_

segment:
  transcripts: true  # false ignores them, and writes pseudo-labels for every recording
  min_duration: 0.5  # seconds of a segment, with its padding
  max_duration: 20  # likewise
  min_pause: 0.2  # seconds between two words' timestamps, for a cut to be made there
  padding: 0.25  # seconds of the pause that are kept at each end, up to half of it
  # A word that was recognised otherwise than it is written counts as the recogniser's error if
  # the similarity of the two spellings, plus this, reaches the recogniser's confidence.
  tolerance: 0.25
  max_cer: 0.15  # of pred_text against text in a segment, both normalised
