"""A file beside a command's output, to which each decoded batch is appended.

It has a line of JSON for each utterance, or for each chunk of long audio and for the VAD's cuts.
Every rank has a file of its own, since appends from several nodes may overwrite each other on NFS.
"""

import glob
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.data.dataset import SpeechDataset
from asrkit.data.records import Utterance
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.files import PARTIAL_SUFFIX, cannot_write, is_stream, refuse_unwritable, remove_partials
from asrkit.inference.resuming.keys import Keys
from asrkit.inference.transcript import Alternative, Transcript, Word
from asrkit.locks import locked

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer

log = logging.getLogger(__name__)

KEY = "asrkit_key"
LINE_START = f'{{"{KEY}": "'.encode()


@contextmanager
def resuming(recognizer: "Recognizer", output: Path | None) -> Iterator[None]:
    """In the block, `recognizer` keeps what it decodes, and reuses what a killed job has kept.

    Every rank enters it, and rank zero writes `output` before its end. The journal is then
    removed, unless the block has failed. Standard output and pipes have none.
    """
    ranks = recognizer.ranks
    if output is None or ranks.broadcast(lambda: is_stream(output)):
        yield
        return
    target = Path(os.path.realpath(output))
    first = target.with_name(target.name + PARTIAL_SUFFIX)
    with ExitStack() as stack:
        keys, earlier = Keys.of(recognizer), {}
        if ranks.is_rank_zero:
            refuse_unwritable(output)
            take_lock(stack, output, target.with_name(f".{target.name}.lock"))
            remove_partials(target)
            earlier = read_lines(files := files_of(first), keys.settings)
            if earlier:
                log.info("Resuming from %s.", first)
            elif files:
                log.info("%s has nothing of this model with these keys, so none is reused.", first)
        ranks.barrier()
        own = first if ranks.is_rank_zero else Path(f"{first}.{ranks.world.rank}")
        # Another node may not see the output's folder.
        kept = own if own.parent.is_dir() else None
        recognizer.journal = Journal(keys, kept, ranks, earlier)
        stack.callback(setattr, recognizer, "journal", Journal())
        yield
        ranks.barrier()
        for file in files_of(first):
            file.unlink(missing_ok=True)


def take_lock(stack: ExitStack, output: Path, lock: Path) -> None:
    try:
        stack.enter_context(locked(lock, timeout=0))
    except TimeoutError as error:
        raise UserError(
            f"{output}: another process is writing it. Wait for that, or give another name."
        ) from error
    except OSError as error:
        raise cannot_write(output, error) from error
    stack.callback(lock.unlink, missing_ok=True)


def files_of(first: Path) -> list[Path]:
    """Rank zero's file and those of any other ranks, as far as they exist."""
    others = first.parent.glob(f"{glob.escape(first.name)}.*")
    return [x for x in (first, *others) if x.exists() and (x == first or x.suffix[1:].isdecimal())]


def read_lines(files: Iterable[Path], settings: str) -> dict[str, bytes]:
    """By key, those made under these settings. They stay packed until they are needed."""
    lines = {}
    for path in files:
        with path.open("rb") as file:
            if not LINE_START.startswith(file.read(len(LINE_START))):
                raise UserError(
                    f"{path}: asrkit keeps its progress under this name, and the file holds "
                    "something else. Move it, or give the output another name."
                )
            file.seek(0)
            for line in file:
                if line.startswith(LINE_START + settings.encode()):
                    with suppress(ValueError):  # a kill may have cut it short
                        lines[json.loads(line)[KEY]] = line
    return lines


@dataclass
class Journal:
    """A row's result is its `Transcript`, or its chunks. The default journal keeps nothing."""

    keys: Keys | None = None
    path: Path | None = None  # this rank's file
    ranks: Ranks = field(default_factory=Ranks)
    earlier: dict[str, bytes] = field(default_factory=dict)  # on rank zero
    seconds_saved: float = 0.0  # that the reused results had taken, over all ranks
    clock: float = 0.0  # when the work began that `record` has yet to be given

    def recall(
        self, data: SpeechDataset, rows: Sequence[int], differing: set[str]
    ) -> dict[int, Any]:
        """The results that earlier jobs have for any of `rows`. Every rank calls this.

        Recordings whose channels were found to differ are added to `differing`.
        """
        results = {}
        found = self.ranks.broadcast(lambda: self.lines_for(data, rows)) if self.keys else {}
        for row, line in found.items():
            entry, utterance = json.loads(line), data.utterance(row)
            results[row] = unpacked(entry, utterance)
            self.seconds_saved += entry["seconds"]
            differing.update([utterance.source] * entry["channels_differ"])
        count = sum(isinstance(x, Transcript) for x in results.values())
        if count or (self.earlier and rows and not results):
            log.info(f"{count:,} of {len(rows):,} utterances or chunks are decoded already.")
        self.clock = time.perf_counter()
        return results

    def lines_for(self, data: SpeechDataset, rows: Sequence[int]) -> dict[int, bytes]:
        if not (self.keys and self.earlier):
            return {}
        keys = zip(rows, self.keys([*map(data.utterance, rows)]), strict=True)
        return {row: self.earlier[key] for row, key in keys if key in self.earlier}

    def record(self, data: SpeechDataset, results: Mapping[int, Any], differing: set[str]) -> None:
        """Append the results that this rank has made since the last call, or since `recall`."""
        if not (self.keys and self.path and results):
            return
        started, self.clock = self.clock, time.perf_counter()
        seconds = (self.clock - started) / len(results) / len(self.ranks)
        rows = [*map(data.utterance, results)]
        entries = (
            {
                KEY: key,
                **packed(result),
                "channels_differ": row.source in differing,
                "seconds": round(seconds, 6),
            }
            for key, row, result in zip(self.keys(rows), rows, results.values(), strict=True)
        )
        self.append(self.path, "".join(f"{json.dumps(x, default=vars)}\n" for x in entries))

    @staticmethod
    def append(path: Path, text: str) -> None:
        try:
            with path.open("ab+") as file:
                file.seek(max(0, file.tell() - 1))
                is_cut_short = file.read() not in (b"", b"\n")
                file.write(b"\n" * is_cut_short + text.encode())
        except OSError as error:
            raise cannot_write(path, error) from error


def packed(result: Transcript | list[Utterance]) -> dict[str, Any]:
    if isinstance(result, Transcript):
        return {"transcript": result}
    return {"chunks": [(chunk.offset, chunk.duration) for chunk in result]}


def unpacked(entry: dict[str, Any], row: Utterance) -> Transcript | list[Utterance]:
    if "chunks" in entry:
        return [row._replace(offset=x, duration=y, to_end=False) for x, y in entry["chunks"]]
    own = entry["transcript"]
    words, nbest = [Word(**x) for x in own["words"]], [Alternative(**x) for x in own["nbest"]]
    phones = [Word(**x) for x in own["phones"]]
    return replace(Transcript(**own), id=row.id, words=words, nbest=nbest, phones=phones)
