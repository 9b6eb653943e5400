"""Han characters, between which words have no spaces."""

import re

CJK_RANGES = "\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
CJK = re.compile(f"([{CJK_RANGES}])")
