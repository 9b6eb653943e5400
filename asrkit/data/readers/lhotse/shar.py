"""What lies beside a Shar shard's cuts: tars of audio or features, and files of other fields."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.records import Member, Problem, RowError
from asrkit.data.storage.paths import as_path
from asrkit.data.storage.tar import by_stem, missing_member, unlisted_member, whole_members

_CUTS = re.compile(r"cuts(\.\d+)?\.jsonl")


class ShardFault(RowError):
    """A fault of the archive, which is told once however many cuts it loses."""


class SharArchive:
    def __init__(self, cuts_file: str, field: str) -> None:
        manifest = as_path(cuts_file).absolute()
        shard = _CUTS.match(manifest.name)
        self.path = str(manifest.with_name(f"{field}{(shard and shard[1]) or ''}.tar"))

    def locate(self, cut_id: str) -> Json:
        """The fields of an utterance that say where its bytes are."""
        if member := unlisted_member(self.path, f"{cut_id}.*"):
            return {"audio": self.path, "member": member}
        members, fault = self._listing
        if cut_id not in members:
            raise ShardFault(fault) if fault else missing_member(cut_id, self.path)
        return {"audio": self.path, "member": members[cut_id]}

    @cached_property
    def _listing(self) -> tuple[dict[str, Member], str]:
        """Its members by cut id, and why some may be lost."""
        try:
            listed, is_whole = whole_members(self.path)
        except RowError as error:
            return {}, str(error)
        fault = (
            f"{self.path} is truncated, so the shard's cuts from here on are lost. Copy it again."
        )
        return by_stem(listed), "" if is_whole else fault


def with_fields(cuts: Iterable[Row | Problem], files: Iterable[str]) -> Iterator[Row | Problem]:
    """The cuts, with the custom values that files such as `topic.000000.jsonl.gz` give them."""
    custom: dict[str, Json] = {}  # by cut id
    for file in files:
        for entry in read_json_rows(file):
            if isinstance(entry, Problem):
                yield entry
            elif "cut_id" in (values := entry[1]):
                custom.setdefault(str(values.pop("cut_id")), {}).update(values)
    for entry in cuts:
        if not isinstance(entry, Problem) and (added := custom.get(str(entry[1].get("id")))):
            own = entry[1].get("custom")
            entry[1]["custom"] = (own if isinstance(own, dict) else {}) | added
        yield entry
