"""Fetch and unpack an archive, so that an interruption leaves nothing that looks complete."""

import http.client
import logging
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
import zlib
from http import HTTPStatus
from pathlib import Path

from tqdm import tqdm

from asrkit.errors import UserError, first_line

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60


def fetch_folder(url: str, inside: str, target: Path, downloads: Path) -> None:
    """Make `target` from the folder `inside` the archive at `url`, which is kept in `downloads`."""
    archive = downloads / url.rpartition("/")[2]
    if not archive.exists():
        _download(url, archive)
    log.info("Unpacking %s", archive)
    with tempfile.TemporaryDirectory(dir=downloads, prefix=".unpacking-") as staging:
        try:
            with tarfile.open(archive) as tar:
                tar.extractall(staging, filter="data")
        except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
            raise UserError(
                f"{archive}: cannot unpack it ({first_line(error)}). If there is room on the disk, "
                "delete it and run this again."
            ) from error
        if not (unpacked := Path(staging, inside)).is_dir():
            raise UserError(f"{archive}: it holds no folder {inside}. Delete it and check --url.")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(unpacked, target)


def _download(url: str, file: Path) -> None:
    partial = file.with_name(f"{file.name}.partial")
    have = partial.stat().st_size if partial.exists() else 0
    log.info("Downloading %s", url)
    try:
        request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server ignored the range
                have = 0
            size = response.headers.get("Content-Length")
            total = have + int(size) if size else None
            with (
                partial.open("ab" if have else "wb") as out,
                tqdm.wrapattr(out, "write", total, initial=have, disable=None) as counted,
            ):
                shutil.copyfileobj(response, counted)
        if total is not None and partial.stat().st_size < total:
            raise ConnectionError("the connection ended early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial.unlink()
        raise UserError(
            f"Cannot download {url} ({first_line(error)}). Run this again to resume, name a "
            f"mirror with --url, or put the archive at {file}."
        ) from error
    partial.rename(file)
