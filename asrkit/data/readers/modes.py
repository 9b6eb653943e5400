"""Ways of reading that the code chooses, and no key does."""

from asrkit.data.options import ReadOptions


class WholeFiles(ReadOptions):
    """Each row is a whole file. Its start, end and channel tell where that was cut from."""


class TextOnly(ReadOptions):
    """Only transcripts are wanted, so a row need have neither audio nor stored features."""
