"""Tell a file's kind by its first bytes, so that one that is not DATA is called what it is."""

import codecs
import re
from contextlib import suppress

from asrkit.data.readers.lines import READ_ERRORS, open_text
from asrkit.data.storage.parquet import MAGIC as PARQUET

HEAD_BYTES = 4096
ARROW = (
    "an Arrow file, as save_to_disk writes it. Write the dataset with to_parquet, and give that."
)
_DECOMPRESS = "Decompress it first: asrkit reads only gzip."
_KINDS = {
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Unpack it, and give the manifest or folder in it.",
    rb"ARROW1|\xff\xff\xff\xff..\0\0\x10\0\0\0": ARROW,
    rb"\x80[\x02-\x05]": "a pickle, which could run any code. Write its rows as JSON Lines.",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP": "an image. Check the path.",
    rb"%PDF-": "a PDF document. Check the path.",
    rb"\x89HDF": "an HDF5 file. Give the lhotse cuts that refer to it.",
    rb"\x93NUMPY": "a NumPy array. Give the lhotse cuts that refer to it.",
    rb"[!-~]+ \0B[CFD]": "a Kaldi archive. Give the Kaldi folder that refers to it.",
    rb"BZh\d1AY": f"compressed with bzip2. {_DECOMPRESS}",
    rb"\xfd7zXZ": f"compressed with xz. {_DECOMPRESS}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_DECOMPRESS}",
    rb"version https://git-lfs": "a Git LFS pointer, in place of the file. Run git lfs pull.",
}
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def head_of(path: str) -> bytes:
    """After any gzip. Nothing if it cannot be read, which its reader will then report."""
    with suppress(*READ_ERRORS), open_text(path) as file:
        return file.buffer.read(HEAD_BYTES)
    return b""


def is_parquet(head: bytes) -> bool:
    return head.startswith(PARQUET + b"\x15")  # a page's header follows, and not a table's


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]


def foreign_kind(head: bytes) -> str | None:
    """What a file is, with the remedy, if it is of a well-known kind that is not DATA."""
    return next((x for magic, x in _KINDS.items() if re.match(magic, head, re.DOTALL)), None)


def is_binary(head: bytes) -> bool:
    """As opposed to text in any encoding."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return len(_CONTROLS.findall(head)) > len(head) / 50
