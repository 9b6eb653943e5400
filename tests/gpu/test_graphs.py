"""With no GPU the same steps run on the same buffers, uncaptured."""

import logging

import pytest
import torch

from asrkit.decoding import graphs
from asrkit.decoding.ctc_beam import beam_ctc
from asrkit.decoding.graphs import GraphedGreedy
from asrkit.decoding.lm.fusion import Fusion, phrase_automaton
from asrkit.decoding.search import Method
from asrkit.decoding.transducer_beam import beam_transducer
from asrkit.heads.transducer import Rnnt
from asrkit.nn.heads import Joint, LstmPredictor, Transducer
from asrkit.types import Padded
from tests.decoding import reference


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def capture(device):
    return graphs.capture if device.type == "cuda" else lambda step: step


def transducer_on(device, durations=None):
    torch.manual_seed(0)
    joint = Joint(encoder_dim=16, predictor_dim=24, vocabulary_size=30, dim=32, durations=durations)
    transducer = Transducer(LstmPredictor(vocabulary_size=30, dim=24, layers=2), joint)
    for parameter in transducer.parameters():
        parameter.normal_(std=0.4)
    joint.output.bias[30] = 6.0
    return transducer.to(device).eval()


def batch_on(device, *lengths):
    return Padded.stack([torch.randn(length, 16) for length in lengths]).to(device)


def paths(hypotheses):
    return [(hypothesis.tokens, hypothesis.frames) for hypothesis in hypotheses]


def expected(transducer, encoded):
    on_cpu = transducer_on("cpu", list(transducer.joint.durations) or None)
    on_cpu.load_state_dict(transducer.state_dict())
    found = paths(reference.greedy_transducer(on_cpu, alone.cpu()) for alone in encoded.unbind())
    assert any(tokens for tokens, _ in found)
    return found


@pytest.mark.parametrize("durations", [None, [0, 1, 2, 4]], ids=["plain", "tdt"])
def test_replays_equal_the_reference_as_batches_and_weights_change(device, capture, durations):
    transducer, greedy = transducer_on(device, durations), GraphedGreedy(capture)
    for change in ("none", "in place", "moved"):
        for parameter in transducer.parameters() if change != "none" else ():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
            parameter.data = parameter.clone() if change == "moved" else parameter.data
        # Only the first of each size is compared, so the others come from the graphs alone.
        for lengths in ((30, 0, 11), (9,), (25, 24), [6] * 17, [5] * 18):
            encoded = batch_on(device, *lengths)
            assert paths(greedy(transducer, encoded)) == expected(transducer, encoded)
    assert (greedy.has_failed, len(greedy.captured)) == (False, 4)


@pytest.mark.parametrize("fault", ["differs", "failed"])
def test_a_faulty_graph_is_given_up_with_one_warning(device, capture, caplog, fault, monkeypatch):
    def faulty(step):
        if fault == "failed":
            raise RuntimeError("no capture today")
        replay = capture(step)
        return lambda: (replay(), step.__self__.tokens.fill_(3))

    monkeypatch.setattr(logging.getLogger("asrkit"), "propagate", True)
    transducer, greedy = transducer_on(device), GraphedGreedy(faulty)
    for _ in range(2):
        encoded = batch_on(device, 30, 12)
        assert paths(greedy(transducer, encoded)) == expected(transducer, encoded)
    [warning] = caplog.messages
    assert fault in warning


def test_the_head_searches_with_its_graphs(device, caplog, monkeypatch):
    """On a CPU the capture fails, and its warning shows that the search went that way."""
    monkeypatch.setattr(logging.getLogger("asrkit"), "propagate", True)
    head, encoded = Rnnt(transducer_on(device)), batch_on(device, 30, 12)
    found = head.search(encoded, Method(graphed=head.graphed_search()), ())
    assert paths(found) == expected(head.module, encoded)
    assert ("without CUDA graphs" in caplog.text) == (device.type == "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("durations", [None, [0, 1, 2, 4]], ids=["plain", "tdt"])
def test_beams_find_what_they_do_on_the_cpu(device, durations):
    def found(place):
        transducer, encoded = transducer_on(place, durations), batch_on(place, 30, 0, 11)
        fusion = Fusion([(phrase_automaton([[1, 2], [2, 3, 4]], 30).to(place), 1.0)])
        log_probs = encoded.with_values(torch.randn(3, 30, 31).log_softmax(-1).to(place))
        return paths(
            beam_transducer(transducer, encoded, 4, 2, fusion) + beam_ctc(log_probs, 4, 2, fusion)
        )

    with torch.backends.cudnn.flags(enabled=False):  # whose LSTM rounds to TF32
        assert found(device) == found(torch.device("cpu"))
