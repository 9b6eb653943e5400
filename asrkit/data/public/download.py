"""Fetch and unpack an archive, so that an interruption leaves nothing that looks complete."""

import logging
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from huggingface_hub.file_download import http_get

from asrkit.errors import UserError, first_line

log = logging.getLogger(__name__)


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
    log.info("Downloading %s", url)
    try:
        with partial.open("ab") as out:
            # lhotse's downloader has no timeout, and takes a broken transfer for a whole one.
            http_get(url, out, resume_size=out.tell())
    except Exception as error:  # the HTTP client, and so its errors, vary with the version
        raise UserError(
            f"Cannot download {url} ({first_line(error)}). Run this again to resume, delete "
            f"{partial.name} to start over, name a mirror with --url, or put the archive at {file}."
        ) from error
    partial.rename(file)
