# The keys of `asrkit score`, which `evaluate` has too.
scoring:  # with either, a second set of figures is of both sides normalised
  # Any of [unicode,english,case,punctuation]. auto is [case,punctuation] if hypotheses and
  # references plainly differ in those.
  normalize: auto
  substitutions: null  # a file of lines such as `mr => mister`
