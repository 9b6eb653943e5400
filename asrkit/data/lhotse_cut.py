"""Any utterance as a lhotse cut, for lhotse's own tools."""

import soundfile
from lhotse import AudioSource, MonoCut, MultiCut, Recording, SupervisionSegment

from asrkit.data.audio import measure_duration
from asrkit.data.records import Utterance


def to_cut(utterance: Utterance) -> MonoCut | MultiCut:
    """A cut with one supervision that spans it. Unreadable audio raises `RowError`."""
    available = measure_duration(utterance)
    duration = available if utterance.to_end else min(utterance.duration, available)
    recording = _recording(utterance.audio)
    if utterance.speed != 1:
        recording = recording.perturb_speed(utterance.speed)
    channels = list(utterance.channels or recording.channel_ids)
    kind, channel = (MonoCut, channels[0]) if len(channels) == 1 else (MultiCut, channels)
    supervision = SupervisionSegment(
        id=utterance.id,
        recording_id=recording.id,
        start=0.0,
        duration=duration,
        channel=channel,
        text=utterance.text,
        speaker=utterance.speaker,
    )
    return kind(
        id=utterance.id,
        start=utterance.offset,
        duration=duration,
        channel=channel,
        recording=recording,
        supervisions=[supervision],
    )


def _recording(path: str) -> Recording:
    # Not Recording.from_file, which chooses among decoders that disagree on rate and length.
    info = soundfile.info(path)
    return Recording(
        id=path,
        sources=[AudioSource(type="file", channels=list(range(info.channels)), source=path)],
        sampling_rate=info.samplerate,
        num_samples=info.frames,
        duration=info.frames / info.samplerate,
    )
