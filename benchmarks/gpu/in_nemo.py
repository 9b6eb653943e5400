"""NeMo's sides."""

from collections.abc import Callable
from functools import partial

from nemo.collections.asr.parts.submodules.rnnt_greedy_decoding import GreedyBatchedRNNTInfer
from torch import Tensor

from asrkit.checkpoint.nemo.weights import nemo_name, stored_weights
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.types import Padded
from benchmarks.gpu.sides import System
from benchmarks.gpu.workload import Workload
from benchmarks.nemo_model import Hybrid
from benchmarks.step import VOCABULARY


def with_one_head(work: Workload, head: str, *, sdpa: bool) -> Hybrid:
    model = Hybrid(work.encoder, sdpa=sdpa, head_dropout=0.0)
    for name in (
        ("optimizer", "ctc") if head == "transducer" else ("optimizer", "predictor", "joint")
    ):
        delattr(model, name)
    return model.to(work.device)


def with_lengths_moved(data: Padded) -> Padded:
    return Padded(data.values, data.lengths.to(data.values.device))


def training(work: Workload, head: str, *, sdpa: bool, with_torchaudio: bool) -> System:
    model = with_one_head(work, head, sdpa=sdpa)
    transducer_nll = partial(model.transducer_nll, with_torchaudio=with_torchaudio)
    nll = model.ctc_nll if head == "ctc" else transducer_nll

    def on(audio: Padded, tokens: Padded) -> Callable[[], Tensor]:
        audio, tokens = with_lengths_moved(audio), with_lengths_moved(tokens)
        return lambda: nll(*model.encode(audio), tokens)

    loss = "torchaudio's" if with_torchaudio else "its own"
    return System(model, on, f"{'sdpa' if sdpa else 'plain'} attention, {loss} transducer loss")


def decoding(work: Workload) -> System:
    own = work.emitting_model().state_dict()
    weights = stored_weights(own, {"transducer": {"joint": {"dropout": 0}}}, nemo_name)
    model = with_one_head(work, "transducer", sdpa=True).eval()
    parts = {"encoder.": model.encoder, "decoder.": model.predictor, "joint.": model.joint}
    for prefix, part in parts.items():
        part.load_state_dict(
            {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
        )
        part.bfloat16()
    search = GreedyBatchedRNNTInfer(model.predictor, model.joint, VOCABULARY, MAX_SYMBOLS_PER_STEP)

    def decode(audio: Padded) -> int:
        mel, lengths = model.features(input_signal=audio.values, length=audio.lengths)
        encoded, lengths = model.encoder(audio_signal=mel.bfloat16(), length=lengths)
        [hypotheses] = search(encoder_output=encoded, encoded_lengths=lengths)
        return sum(len(hypothesis.y_sequence) for hypothesis in hypotheses)

    paths = f"sdpa attention, CUDA graphs: {search.decoding_computer.cuda_graphs_mode}"
    return System(model, lambda audio, _: partial(decode, with_lengths_moved(audio)), paths)
