# The keys of `asrkit export`.
decoding:
  head: null  # transducer, attention or ctc; null is every head that the format has room for
