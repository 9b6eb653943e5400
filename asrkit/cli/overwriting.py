"""No command writes over a file that it reads, or over a run's own."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from asrkit.errors import UserError
from asrkit.files import AUDIO_SUFFIXES, MODEL_SUFFIXES
from asrkit.urls import is_url

if TYPE_CHECKING:
    from asrkit.data.records import Utterance
    from asrkit.data.storage.paths import AnyPath

KALDI_FILES = ("*.scp", "*.scp.gz", "text", "text.gz", "segments*", "utt2*", "spk2*", "reco2*")
TRANSFORMERS_FILES = ("*config.json", "tokenizer.*", "*.safetensors", "*.index.json", "README.md")
RENAME = "Give the output another name."


def refuse_to_overwrite(output: Path, inputs: Iterable[str | Path], *, text: bool = True) -> None:
    """`inputs` are as the user gave them: any MODEL, DATA or plain file. `output` is a file."""
    if output.is_dir():
        raise UserError(f"{output}: this is a folder. Give the name of a file to write.")
    _refuse_among(output, (file for path in inputs for file in _files_behind(str(path))))
    refuse_a_runs_file(output)
    if text and os.path.realpath(output).lower().endswith(AUDIO_SUFFIXES + MODEL_SUFFIXES):
        raise UserError(
            f"{output}: the output is text, and this names audio or a model. Rename it."
        )


def refuse_to_overwrite_audio(output: Path, utterances: Iterable["Utterance"]) -> None:
    """For once DATA has been opened. Its audio can have any name, and be anywhere."""
    from asrkit.data.source_files import audio_files  # deferred, so that --help answers at once

    _refuse_among(output, (file for row in utterances for file in audio_files(row)))


def refuse_a_runs_file(output: Path) -> None:
    """Of any run, and also one that the run has yet to write."""
    for path in (output.absolute(), Path(os.path.realpath(output))):
        for folder in path.parents:
            if any(fnmatch(str(path.relative_to(folder)), name) for name in _run_files(folder)):
                raise UserError(f"{output}: this is a run's own file. {RENAME}")


def _refuse_among(output: Path, files: Iterable[str | Path]) -> None:
    if not output.is_file():
        return
    status = output.stat()
    for file in files:
        with suppress(OSError, ValueError):
            if os.path.samestat(status, Path(file).stat()):  # so also through a link of any kind
                raise UserError(f"{output}: this is an input, or in one of the inputs. {RENAME}")


def _files_behind(given: str) -> Iterator[Path]:
    # These imports are deferred, so that --help answers at once.
    from asrkit.checkpoint.hub import Repository, is_repository_id
    from asrkit.data.source_files import source_files
    from asrkit.data.storage.patterns import expand

    if is_url(given):
        return
    if is_repository_id(given):
        name, _, revision = given.partition("@")
        with suppress(UserError):
            given = str(Repository.cached(name, revision or None).snapshot)
    # A tar's manifest lies beside it.
    for path in {x.parent if x.suffix == ".tar" else x for x in map(Path, expand(given))}:
        files = _files_in(path) if path.is_dir() else source_files(str(path))
        yield from (file for file in files if isinstance(file, Path))


def _files_in(folder: Path) -> Iterator["AnyPath"]:
    """Those of its corpus or model. Any other, such as an earlier output, may be replaced."""
    from asrkit.data.readers import kaldi, tarred
    from asrkit.data.readers.lhotse import sets as lhotse_sets
    from asrkit.data.source_files import files_of_set

    patterns = ["*.tar", f"{tarred.MANIFEST}*", f"{tarred.SHARDED_MANIFESTS}/*"]
    patterns += _run_files(folder)
    if kaldi.is_kaldi_folder(folder):
        patterns += KALDI_FILES
    if (folder / "config.json").exists():
        patterns += TRANSFORMERS_FILES
    yield from (file for pattern in patterns for file in folder.glob(pattern))
    with suppress(OSError, UserError):  # reading the folder will report it
        yield from files_of_set(folder)
    for manifest in (*lhotse_sets.manifests_in(folder), *folder.glob("*supervisions*.json*")):
        yield from (manifest, lhotse_sets.partner_of(manifest))


def _run_files(folder: Path) -> list[str]:
    """Glob patterns, if this is a run folder."""
    signs = ("config.yaml", "train.log", "metrics.csv", "last.ckpt", "best.safetensors")
    found = [name for name in signs if os.path.lexists(folder / name)]
    if len(found) < 2 and "last.ckpt" not in found:
        return []
    from asrkit.training.run_folder import RunFolder  # loads torch

    return [str(pattern) for pattern in RunFolder(Path()).own_files()]
