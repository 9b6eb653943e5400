"""Requests to object stores and web servers, through fsspec, repeated while a store is down."""

import errno
import logging
import math
import mmap
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

from asrkit.data.storage.cache import current_cache
from asrkit.errors import UserError, first_line
from asrkit.urls import redacted, store_of

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# A store that has never answered more likely has a wrong address than an outage.
SECONDS_TO_FIRST_ANSWER, SECONDS_OF_OUTAGE = 10.0, 300.0
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 4.0  # seconds
SECONDS_TO_WARN = 2.0
SILENT_SECONDS = 60  # of an open connection, before it counts as broken
_HOW_TO_SIGN_IN = {
    "s3": "Check the AWS credentials and AWS_ENDPOINT_URL, or set FSSPEC_S3_ANON=true if it is "
    "public",
    "gs": "Check the Google credentials, as `gcloud auth application-default login` sets them",
    "https": "Put the user and the password in ~/.netrc, or renew a signed URL",
    "http": "Put the user and the password in ~/.netrc, or renew a signed URL",
    "hf": "Check its name, accept its terms on its page, and run `hf auth login`",
}
_EXTRAS = {"s3": "s3", "gs": "gcs"}
_answered: set[str] = set()  # stores
_stopping: Any = b"\0"
_filesystems: dict[tuple[int, str], Any] = {}  # by process and scheme


class StoreError(UserError):
    """A fault of the store and not of one row, so no row is skipped for it."""


class Denied(StoreError):
    """Some stores also answer so for a file that is not there."""


class Entry(NamedTuple):
    """A file or a folder in a store."""

    is_folder: bool
    size: int  # in bytes; 0 if the server does not tell
    version: str  # changes with the content, if the server tells


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def describe(url: str) -> Entry:
    """As every request here, it raises `FileNotFoundError` or `StoreError`."""
    return _entry(request(url, lambda store: store.info(url)))


def list_folder(url: str) -> dict[str, Entry | None]:
    """By the last part of each URL. A web server's index page gives names alone."""
    listed = request(url, lambda store: store.ls(f"{url}/" if is_web(url) else url, detail=True))
    if is_web(url):
        links = (x["name"].removeprefix(url).strip("/") for x in listed)
        return {name: None for name in links if name and not {*name} & {*"/?#"}}
    inside = (x for x in listed if not url.endswith(f"://{x['name'].rstrip('/')}"))
    return {x["name"].rstrip("/").rpartition("/")[2]: _entry(x) for x in inside}


def download(url: str, expected: Entry, file: BinaryIO) -> None:
    """Write the whole of `url` to `file`, which has a name."""

    def fetch(store: Any) -> None:
        store.get_file(url, file.name)
        if not expected.size:  # nothing else would show that it sent an error page
            _compare(url, expected, store)
        elif (size := file.seek(0, os.SEEK_END)) != expected.size:
            _compare(url, expected, store)
            raise OSError(f"it sent {size:,} of {expected.size:,} bytes")

    _request_known(url, fetch)
    if expected.size:  # a request of its own, so that an outage now does not repeat the download
        require_unchanged(url, expected)


def read_range(url: str, start: int, end: int, expected: Entry) -> bytes:
    def fetch(store: Any) -> bytes:
        content = store.cat_file(url, start=start, end=end)
        if len(content) != end - start:
            _compare(url, expected, store)
            raise OSError(f"it sent {len(content):,} of {end - start:,} bytes")
        return content

    return _request_known(url, fetch)


def require_unchanged(url: str, expected: Entry) -> None:
    _request_known(url, partial(_compare, url, expected))


def _request_known(url: str, call: Callable[[Any], Result]) -> Result:
    """For a file that the store has described. One that restarts may deny having it for a while."""

    def attempt(store: Any) -> Result:
        try:
            return call(store)
        except FileNotFoundError as error:
            if isinstance(_lasting_fault(url, error), FileNotFoundError):
                raise OSError("the file was there when this command began, and is not") from None
            raise

    return request(url, attempt)


def _compare(url: str, expected: Entry, store: Any) -> None:
    """In a shard that was replaced, the index would give rows each other's audio."""
    if (found := _entry(store.info(url))).is_folder:
        raise OSError("it sent a web page in the file's place")
    if found != expected:
        raise StoreError(f"{url}: it has changed since this command began. Run the command again.")


def request(url: str, call: Callable[[Any], Result]) -> Result:
    """`call` of the URL's fsspec filesystem, repeated with exponential backoff."""
    filesystem, store, pause = _filesystem(url), store_of(url), FIRST_PAUSE
    started, first_failure, has_warned = time.monotonic(), math.inf, False
    while True:
        try:
            result = call(filesystem)
        except Exception as error:  # each store's client has errors of its own
            # The client's errors quote the URL with its credentials, so they are not chained.
            if fault := _lasting_fault(url, error):
                raise fault from None
            cause = redacted(first_line([*_causes(error)][-1]))
        else:
            _note_answer(store)
            return result
        now, is_known = time.monotonic(), current_cache().has_mark(store)
        patience = SECONDS_OF_OUTAGE if is_known else SECONDS_TO_FIRST_ANSWER
        if _stopping[0]:
            patience = SECONDS_TO_WARN
        if now - (first_failure := min(first_failure, now)) > patience:
            raise StoreError(
                f"{url}: the store has not answered in {now - started:.0f} s ({cause}). "
                "Check its address and the network, and run the same command again."
            )
        if now - started > SECONDS_TO_WARN and is_known and not has_warned:
            has_warned = True
            log.warning(f"{store} does not answer ({cause}). Trying for up to {patience:g} s.")
        time.sleep(pause * random.Random().uniform(0.5, 1))  # so that ranks do not ask in step
        pause = min(2 * pause, LONGEST_PAUSE)


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Yield a function after which no outage is waited out, here or in a process forked later."""
    global _stopping
    before, _stopping = _stopping, mmap.mmap(-1, 1)
    try:
        yield partial(_stopping.__setitem__, 0, 1)
    finally:
        _stopping = before


def _note_answer(store: str) -> None:
    """For the whole node, since each epoch has new workers."""
    if store not in _answered:
        current_cache().mark(store)
        _answered.add(store)


def _filesystem(url: str) -> Any:
    # A forked process needs its own. It also keeps its parent's, since to finalise those would
    # close connections that the parent still uses.
    key = os.getpid(), url.partition("://")[0]
    if key not in _filesystems:
        _filesystems[key] = _connect(url, key[1])
    return _filesystems[key]


def disconnect() -> None:
    """The next request reads the credentials and the endpoint anew."""
    _answered.clear()
    for scheme in _HOW_TO_SIGN_IN:
        _filesystems.pop((os.getpid(), scheme), None)


def _connect(url: str, scheme: str) -> Any:
    import fsspec  # slow to import

    if scheme not in _HOW_TO_SIGN_IN:
        known = ", ".join(f"{name}://" for name in _HOW_TO_SIGN_IN)
        raise StoreError(f"{url}: asrkit does not read {scheme}://. It reads {known}.")
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if scheme == "s3":  # or it would ask for a large file whole, hang up, and ask again in parts
        options["max_concurrency"] = 1
    if scheme == "gs":  # or gcsfs would also use gRPC, which does not survive a fork
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    if is_web(url):
        import aiohttp

        # With aiohttp's own limit, no download could take over five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True}  # proxies and .netrc
    try:
        filesystem = fsspec.filesystem(scheme, **options)
    except ImportError as error:
        raise StoreError(
            f"{url}: reading {scheme}:// needs a package that is not installed. "
            f"Run pip install 'asrkit[{_EXTRAS[scheme]}]'."
        ) from error
    if scheme == "s3":  # on top of botocore's retries, its own would hide a minute of outage
        filesystem.retries = 1
    return filesystem


def _entry(info: dict[str, Any]) -> Entry:
    is_folder = info["type"] == "directory" or info.get("mimetype") == "text/html"
    version = next(filter(None, map(info.get, ("ETag", "etag", "blob_id", "Last-Modified"))), "")
    return Entry(is_folder, info.get("size") or 0, str(version).strip('"'))


def _lasting_fault(url: str, error: Exception) -> Exception | None:
    """What to raise, if asking again would not help."""
    if isinstance(error, StoreError):
        return error
    causes = [*_causes(error)]
    status = next(filter(None, map(_status, causes)), None)
    kind = type(causes[-1]).__name__  # botocore's errors share no class with the others
    if status in (401, 403) or "Credentials" in kind:
        remedy = _HOW_TO_SIGN_IN[url.partition("://")[0]]
        cause = first_line(causes[-1])
        return Denied(f"{url}: access is denied ({cause}). {remedy}.")
    # fsspec reports any failure of a web server as a missing file, with the true one as its cause.
    if status == 404 or (status is None and isinstance(causes[-1], FileNotFoundError)):
        return FileNotFoundError(errno.ENOENT, "there is no such file in the store")
    if getattr(causes[-1], "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # of the local disk
        return causes[-1] if isinstance(causes[-1], OSError) else error
    is_refused = status is not None and 400 <= status < 500 and status not in (408, 429)
    is_malformed = isinstance(error, ValueError | NotImplementedError) or "Validation" in kind
    if is_refused or is_malformed:
        cause = first_line(causes[-1])
        return StoreError(f"{url}: the request is refused ({cause}). Check the URL.")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: Any) -> int | None:
    """The HTTP status in an error of aiohttp, botocore, httpx or gcsfs."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if str(error).startswith("Forbidden: "):  # gcsfs keeps no status for it
        return 403
    statuses = (vars(error).get("status"), getattr(response, "status_code", None))
    return next((x for x in (*statuses, vars(error).get("code")) if isinstance(x, int)), None)
