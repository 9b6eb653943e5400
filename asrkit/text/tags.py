"""Tags, such as <unk> and [noise]: text in brackets that stands for no spoken word."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from asrkit.cjk import UNSPACED

_WORD = r"[^\s\0<>\[\]{}\N{LOWER ONE EIGHTH BLOCK}]{1,32}"
_INSIDE = rf"{_WORD}(?: {_WORD}){{0,2}}"
TAG = re.compile(rf"(<{_INSIDE}>|\[{_INSIDE}\]|\{{{_INSIDE}\}})")
UNKNOWN = "<unk>"
OTHER_UNKNOWN = "<|unk|>"  # the unknown token's name where <unk> is a token to be learnt
# SentencePiece, ARPA files and the exports have their own uses for these names.
RESERVED = (UNKNOWN, OTHER_UNKNOWN, "<s>", "</s>", "<pad>", "<blank>", "<blk>")
MOST_TAGS = 100  # that become tokens; some corpora put any word in brackets


def count_tags(texts: Iterable[str]) -> Counter[str]:
    return Counter(tag for text in texts for tag in TAG.findall(text))


def tags_to_learn(texts: Iterable[str]) -> list[str]:
    return [tag for tag, _ in count_tags(texts).most_common() if tag not in RESERVED][:MOST_TAGS]


def without_tags(text: str, is_left_out: Callable[[str], bool]) -> str:
    """The words on either side of a tag stay apart, and a mark after it joins the word before."""
    if not TAG.search(text):
        return text
    result, *parts = TAG.split(text)
    for tag, after in zip(parts[::2], parts[1::2], strict=True):
        if not is_left_out(tag):
            result += tag
        elif not after[:1].isalnum():
            result = result.rstrip() if after else result
        elif result[-1:].isalnum() and not UNSPACED.search(result[-1] + after[0]):
            result += " "
        result += after
    return " ".join(result.split())
