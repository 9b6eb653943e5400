"""Tell a URL from a path, and keep its credentials out of whatever is shown or stored."""

import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# A user and a password, and the query, which is where a signed URL has its token.
_USER = re.compile(r"(?<=://)(?:[^/\s\"]*|[^/\s:\"]+:(?!\d+/)[^\s@\"]*)@")
_QUERY = re.compile(r"""(?i)(\bhttps?://[^\s?]*)\?[^\s'"]*[^\s'".,:)]""")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def redacted(text: str) -> str:
    """`text` without the user, the password and the query of any URL in it."""
    return _QUERY.sub(r"\1", without_user(text)) if "://" in text else text


def without_user(text: str) -> str:
    """`text` without the user and the password of any URL in it."""
    return _USER.sub("", text) if "://" in text else text


def store_of(url: str) -> str:
    """The scheme, with the bucket or the host."""
    return "/".join(redacted(url).split("/")[:3])
