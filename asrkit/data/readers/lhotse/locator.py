"""Find the audio and the features that the cuts of one manifest name."""

from collections.abc import Iterator

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lhotse.features import FeatureLocator
from asrkit.data.readers.lhotse.rows import objects_with
from asrkit.data.readers.lhotse.shar import SharArchive
from asrkit.data.readers.lhotse.yaml_rows import is_yaml, read_yaml_rows
from asrkit.data.readers.lines import row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import Problem
from asrkit.data.storage.paths import as_path

_PIPE = "pipe:"  # as the start of a URL, lhotse runs the rest


def read_rows(path: str) -> Iterator[Row | Problem]:
    """Of any lhotse manifest."""
    return read_yaml_rows(path) if is_yaml(path) else read_json_rows(path)


class Locator:
    """`sources_file` lists the recordings of the cuts or supervisions in `path`."""

    def __init__(self, path: str, sources_file: str, options: ReadOptions) -> None:
        folder = as_path(path).parent
        self.file = AudioLocator(
            lambda: (source["source"] for source in _listed("source", sources_file)),
            folder,
            strict=options.strict,
        )
        self.features = FeatureLocator(path, lambda: _listed("storage_type", path), folder, options)
        self.shar_audio = SharArchive(path, "recording")
        self.shar_features = SharArchive(path, "features")

    def source(self, source: Json) -> tuple[str, str]:
        """Its type, and its full path or URL, its command, or its bytes in base64."""
        kind = fields.required(source, "type")
        if kind not in ("file", "url", "command", "memory"):
            raise fields.invalid("type", kind, "file, url, command or memory, outside a Shar set")
        written = fields.string(fields.required(source, "source"), "source")
        if kind == "url" and written.startswith(_PIPE):
            return "command", written.removeprefix(_PIPE)
        return kind, self.file(written) if kind in ("file", "url") else written


def _listed(key: str, path: str) -> Iterator[Json]:
    for row in row_values(read_rows(path)):
        yield from objects_with(key, row)
