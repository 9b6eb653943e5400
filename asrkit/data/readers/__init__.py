"""One reader a format.

A reader is a generator, `read(path, options)`. It yields an `Utterance` for each good row and a
`Problem` for each bad one, and goes on, so that one pass finds every fault. It opens no audio.
With `options.strict`, a missing transcript or audio file is a problem too.
"""
