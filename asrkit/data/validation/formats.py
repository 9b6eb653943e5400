"""Whether rows of stored features are of the width and frame shift that a model takes."""

import logging
import math
from collections.abc import Iterable, Iterator

from asrkit.data.records import RowError, Utterance
from asrkit.data.stored_features import FeatureFormat, feature_format
from asrkit.errors import UserError

log = logging.getLogger(__name__)

KALDI = "kaldi"  # the type of a Kaldi folder's features
UNNAMED_KINDS = {
    "",
    KALDI,
    "kaldi_native_io",
}  # they say where features lie, not how they were made


def describe(form: FeatureFormat) -> str:
    return f"{form.width} wide, a frame every {1000 * form.frame_shift:g} ms"


def refuse_audio(utterance: Utterance) -> None:
    if utterance.features is None:
        raise UserError(
            f"{utterance.origin}: the model takes stored features, and this is audio. Give lhotse "
            "cuts with features or a Kaldi folder with feats.scp, or use a model of audio."
        )


def mismatch(own: FeatureFormat, wanted: FeatureFormat, whose: str = "the model's") -> str | None:
    """As a row's "cause. Remedy."."""
    if own.width == wanted.width and math.isclose(
        own.frame_shift, wanted.frame_shift, rel_tol=0.01
    ):
        return None
    remedy = "Extract them with the same settings"
    if own.kind == KALDI and own.width == wanted.width:
        remedy += ", or write their true shift, in seconds, in the Kaldi folder's file frame_shift"
    return f"its features are {describe(own)}, and {whose} are {describe(wanted)}. {remedy}."


def formats_of(utterances: Iterable[Utterance]) -> Iterator[tuple[Utterance, FeatureFormat]]:
    """Rows whose storage cannot be read are left for the loader to report, unless all are such."""
    failure, is_any_read = None, False
    for utterance in utterances:
        refuse_audio(utterance)
        try:
            yield utterance, feature_format(utterance)
            is_any_read = True
        except RowError as error:
            failure = failure or UserError(f"{utterance.origin}: {error}")
    if failure and not is_any_read:
        raise failure


def first_format(utterances: Iterable[Utterance]) -> FeatureFormat:
    return next(formats_of(utterances))[1]


def refuse_other_formats(utterances: Iterable[Utterance], wanted: FeatureFormat) -> None:
    """Another extractor only earns a warning, since two names may stand for the same features."""
    kinds = {wanted.kind, *UNNAMED_KINDS}
    for utterance, own in formats_of(utterances):
        if reason := mismatch(own, wanted):
            raise UserError(f"{utterance.origin} ({utterance.id}): {reason}")
        if wanted.kind not in UNNAMED_KINDS and own.kind not in kinds:
            kinds.add(own.kind)
            log.warning(
                f"{utterance.origin}: these features are of type {own.kind}, and the model's are "
                f"{wanted.kind}. Unless the two are computed alike, expect many errors."
            )
