"""A Hugging Face repository, as huggingface_hub's cache has it or as the hub does."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from asrkit.errors import UserError, first_line
from asrkit.files import MODEL_SUFFIXES

TIMEOUT_SECONDS = 20  # the client has none of its own, and many compute nodes have no network
DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR
# These are tested in Transformers' format. Their licences are for a cache that lacks the card.
TESTED_MODELS = dict.fromkeys(
    ["nvidia/parakeet-ctc-0.6b", "nvidia/parakeet-tdt-0.6b-v3", "nvidia/canary-1b-v2"], "cc-by-4.0"
)
_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)


def is_repository_id(model: str) -> bool:
    """OWNER/NAME or OWNER/NAME@REVISION. A mistyped path should not go out to the network."""
    looks_local = model.endswith(MODEL_SUFFIXES) or Path(model.partition("/")[0]).exists()
    return bool(_ID.fullmatch(model)) and not looks_local


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    files: frozenset[str]
    snapshot: Path | None = None  # with one, only the files that are in the cache are seen

    @classmethod
    def cached(cls, name: str, revision: str | None) -> Self:
        from huggingface_hub import snapshot_download

        with _explained():
            folder = Path(
                snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
            )
        files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
        return cls(name, revision, frozenset(map(Path.as_posix, files)), folder)

    @classmethod
    def online(cls, name: str, revision: str | None) -> Self:
        from huggingface_hub import model_info

        with _explained():
            listing = model_info(name, revision=revision, timeout=TIMEOUT_SECONDS).siblings
        return cls(name, revision, frozenset(file.rfilename for file in listing or ()))

    def fetch(self, file: str) -> Path:
        """The cache's lock lets one of many processes download it, while the others wait."""
        from huggingface_hub import hf_hub_download

        if self.snapshot:
            return self.snapshot / file
        with _explained():
            return Path(hf_hub_download(self.name, file, revision=self.revision))


@contextmanager
def _explained() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise UserError(
            "this Hugging Face repository is gated. Accept its terms on its page, then run "
            "`hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(
            "this Hugging Face repository has no such revision. Check what follows the @."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            "there is no such file here, and no such Hugging Face repository. Check the name. A "
            "private model needs `hf auth login`."
        ) from error
    except Exception as error:  # huggingface_hub lets its HTTP client's errors through
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            raise UserError(
                f"the Hugging Face cache cannot be written ({error}). Make room, or set HF_HOME to "
                "another folder."
            ) from error
        raise UserError(
            "there is no such file here, it is not in the cache, and it cannot be fetched from "
            f"Hugging Face ({first_line(error)}). Check the name and the network, or run the "
            "command once on a machine that has a network and shares HF_HOME."
        ) from error
