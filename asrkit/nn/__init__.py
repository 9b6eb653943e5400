"""The model and its parts. Configs and model files name the classes exported here."""

from asrkit.nn.conditioning import LanguageConditioning
from asrkit.nn.conformer import ConformerEncoder
from asrkit.nn.decoder import AttentionDecoder
from asrkit.nn.features import LogMel, SpecAugment
from asrkit.nn.heads import CtcHead, Joint, LstmPredictor, StatelessPredictor
from asrkit.nn.precomputed import PrecomputedFeatures
from asrkit.types import Padded

__all__ = [
    "AttentionDecoder",
    "ConformerEncoder",
    "CtcHead",
    "Joint",
    "LanguageConditioning",
    "LogMel",
    "LstmPredictor",
    "Padded",
    "PrecomputedFeatures",
    "SpecAugment",
    "StatelessPredictor",
]
