"""Spell text in the Unicode form that a vocabulary has, such as Hangul as jamo.

Transcripts are read as NFC, but a tokenizer may have been trained on any equivalent form.
"""

import unicodedata
from collections.abc import Iterable


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


class Alphabet:
    def __init__(self, pieces: Iterable[str]) -> None:
        self.characters = {" "}.union(*pieces)
        # NFC takes some letters apart, such as Bengali's with a nukta, and replaces others.
        self.excluded_from_nfc = {
            composed(character): character
            for character in sorted(self.characters)
            if not self.characters.issuperset(composed(character))
        }

    def spell(self, text: str) -> str:
        """A canonical equivalent of `text`: NFC, except where only another form can be written."""
        if text.isascii():
            return text
        text = composed(text)
        for normal, own in self.excluded_from_nfc.items():
            text = text.replace(normal, own)
        for character in set(text) - self.characters:
            text = text.replace(character, self.decomposed(character))
        return text

    def decomposed(self, character: str) -> str:
        """Its parts, of which the first may keep one mark, as Vietnamese vowels often do."""
        parts = unicodedata.normalize("NFD", character)
        base, marks = parts[0], parts[1:]
        partly = (composed(base + mark) + marks.replace(mark, "", 1) for mark in marks)
        for form in (*partly, parts):
            if self.characters.issuperset(form) and composed(form) == character:
                return form
        return character
