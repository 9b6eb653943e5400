"""Scripts in which words have no spaces between them."""

import re

import regex

CJK_RANGES = "\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
CJK = re.compile(f"([{CJK_RANGES}])")
# One character. Line_Break=SA is Thai, Lao, Khmer, Burmese and their kin. The code points are the
# marks that both kinds of kana share, such as the long vowel's, which Unicode gives no script.
UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=SA}"
    r"\u3006\u3099-\u309c\u30fc\uff70\uff9e\uff9f]"
)
