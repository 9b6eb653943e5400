import logging
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from asrkit.errors import UserError
from asrkit.losses.backends import PREFERRED, Selector
from asrkit.losses.ctc import torch_ctc_loss
from asrkit.losses.otc import cpu, cuda
from asrkit.losses.otc.graph import NO_STARS, Graphs, StarWeights
from asrkit.losses.otc.loss import otc_loss
from asrkit.losses.otc.selection import compare_with_torch, select_backend
from asrkit.types import Padded, Pronunciations
from tests.kernels.host.build import HostLauncher, build_library
from tests.losses.otc_reference import BLANK, assert_as_defined, random_batch, results

CPU = torch.device("cpu")
STARS = StarWeights(-1.5, -0.5)
ICEFALLS_CASES = (
    *("ctc", "zero", "recipe", "bypass", "self_loop", "flawed", "inserted", "short", "impossible"),
    *("empty", "phone_ctc", "phone", "phone_flawed"),
)


@pytest.fixture
def otc(backend):
    return select_backend(CPU, backend)


def icefalls_case(test_data, name):
    """Its arrays and its transcript. icefall's blank is first, so each token's id is one less."""
    arrays = np.load(test_data / "otc/otc.npz")
    assert tuple(arrays["cases"]) == ICEFALLS_CASES
    case = {key.split(".")[1]: arrays[key] for key in arrays if key.startswith(f"{name}.")}
    if "tokens" in case:
        words = np.split(case["tokens"] - 1, case["word_lengths"].cumsum().astype(int))[:-1]
        return case, Pronunciations([[word.tolist()] for word in words])
    ids = {phone: int(number) - 1 for phone, number in map(str.split, arrays["phone_tokens"])}
    lexicon = defaultdict(list)
    for word, *phones in map(str.split, arrays["phone_lexicon"]):
        lexicon[word].append([ids[phone] for phone in phones])
    words = [lexicon.get(word, lexicon["<UNK>"]) for word in str(case["text"]).split()]
    return case, Pronunciations(words, ids["SIL"])


@pytest.mark.parametrize("name", ICEFALLS_CASES)
def test_icefalls_values(test_data, otc, name):
    case, transcript = icefalls_case(test_data, name)
    stars = StarWeights(float(case["bypass_weight"]), float(case["self_loop_weight"]))
    logits = Padded.stack([torch.from_numpy(case["logits"]).roll(-1, 1)])
    actual = {key: x[0] for key, x in results(logits, [transcript], stars, otc).items()}
    assert actual["loss"].item() == pytest.approx(case["loss"], abs=1e-4)
    if name == "impossible":
        assert not actual["gradient"].any()
        assert (actual["best score"], actual["best path"].tolist()) == (-math.inf, [-1] * 4)
        return
    np.testing.assert_allclose(actual["gradient"].roll(1, 1), case["grad"], atol=1e-5, rtol=0)
    assert actual["best score"].item() == pytest.approx(case["best_score"], abs=1e-4)
    classes = logits.values.shape[2]
    icefalls_ids = np.array([*range(1, classes), 0, classes])
    assert icefalls_ids[actual["best path"].numpy()].tolist() == case["best_path"].tolist()


@pytest.mark.parametrize("seed", range(16))
def test_it_sums_and_searches_every_path_of_the_definition(otc, seed):
    assert_as_defined(*random_batch(seed), otc)


@pytest.mark.parametrize("frames", [(0, 0), (0, 2), (1, 1)])
@pytest.mark.parametrize("seed", [0, 1, 6])
def test_no_frames_and_no_path(otc, seed, frames):
    logits, transcripts, stars = random_batch(seed, frames, words=(0, 3))
    assert_as_defined(logits, transcripts, stars, otc)
    losses = results(logits, transcripts, stars, otc)["loss"]
    assert losses.isfinite().tolist() == [True, False]


def test_with_both_arcs_off_it_is_ctc(otc):
    logits, transcripts, _ = random_batch(0, (60, 25, 40), (9, 4, 0), most_alternatives=1)
    ids = [[token for [word] in x.words for token in word] for x in transcripts]
    tokens = Padded.stack([torch.tensor(own, dtype=torch.long) for own in ids])
    actual = results(logits, transcripts, NO_STARS, otc)
    values = logits.values.requires_grad_()
    losses = torch_ctc_loss(logits.with_values(values.double().log_softmax(2)), tokens).float()
    [gradient] = torch.autograd.grad(losses.sum(), values)
    torch.testing.assert_close((actual["loss"], actual["gradient"]), (losses, gradient))
    assert not actual["stars"].any()


def test_order_and_padding_change_nothing(otc):
    logits, transcripts, stars = random_batch(1, (7, 20, 1, 12), (2, 5, 3, 0))
    together, order = results(logits, transcripts, stars, otc), [2, 0, 3, 1]
    junk = logits.values.where(logits.mask()[..., None], 1e4 * logits.values)
    shuffled = Padded(junk[order], logits.lengths[order])
    actual = results(shuffled, [transcripts[b] for b in order], stars, otc)
    torch.testing.assert_close(actual, {name: x[order] for name, x in together.items()})
    for b, own in enumerate(logits.unbind()):
        for name, [x] in results(Padded.stack([own]), [transcripts[b]], stars, otc).items():
            torch.testing.assert_close(
                x, together[name][b][: len(x)] if x.ndim else together[name][b]
            )


def test_nan_in_the_padding_reaches_nothing(otc):
    logits, transcripts, stars = random_batch(1)
    graphs, outcomes = Graphs.of(transcripts, BLANK, stars), []
    for padding in (0.0, math.nan):
        values = logits.values.log_softmax(2).where(logits.mask()[..., None], padding)
        losses, counts = otc_loss(logits.with_values(values.requires_grad_()), graphs, otc)
        outcomes.append([losses, counts, *torch.autograd.grad(losses.sum(), values)])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


def test_each_utterances_gradient_has_its_own_scale(otc):
    logits, transcripts, stars = random_batch(0)
    values, scales = logits.values.requires_grad_(), torch.tensor([2.0, 1.0, -3.0, 0.5])
    graphs = Graphs.of(transcripts, BLANK, stars)
    losses, _ = otc_loss(logits.with_values(values.log_softmax(2)), graphs, otc)
    expected = scales[:, None, None] * results(logits, transcripts, stars, otc)["gradient"]
    torch.testing.assert_close(*torch.autograd.grad(losses, values, scales), expected)


@pytest.mark.parametrize("stars", [STARS, NO_STARS])
@pytest.mark.parametrize("frame", [0, 4, 8])
def test_nan_stays_nan_and_in_its_own_utterance(otc, stars, frame):
    logits, transcripts, _ = random_batch(0, (7, 9), (1, 2))
    healthy = results(logits, transcripts, stars, otc)
    logits.values[1, frame, 0] = math.nan
    actual = results(logits, transcripts, stars, otc)
    assert all(torch.equal(x[0], healthy[name][0]) for name, x in actual.items())
    assert actual["loss"][1].isnan()
    assert actual["best score"][1].isnan()
    assert actual["gradient"][1].isnan().all()
    assert (actual["best path"][1] == -1).all()


@pytest.mark.parametrize("masked", [np.s_[..., 1], np.s_[:, 1, :BLANK]], ids=["token", "frame"])
def test_masked_tokens_have_no_path_through_them(otc, masked):
    logits, transcripts, stars = random_batch(0)
    logits.values[masked] = -1e4
    expected = results(logits, transcripts, stars, otc)
    logits.values[masked] = -math.inf
    torch.testing.assert_close(results(logits, transcripts, stars, otc), expected)


def test_bfloat16_is_computed_in_float32(otc):
    logits, transcripts, stars = random_batch(1, (50, 30), (6, 4))
    graphs = Graphs.of(transcripts, BLANK, stars)
    narrow = logits.values.log_softmax(2).bfloat16().requires_grad_()
    wide = narrow.detach().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        actual = otc_loss(logits.with_values(narrow), graphs, otc)
    expected = otc_loss(logits.with_values(wide), graphs, otc)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    (actual.losses + expected.losses).sum().backward()
    assert actual.losses.dtype == torch.float32
    assert torch.equal(narrow.grad, wide.grad.bfloat16())


def test_threads_change_no_bit(monkeypatch):
    batch, before = random_batch(1, (30, 50, 9), (4, 8, 1)), torch.get_num_threads()
    expected = results(*batch, select_backend(CPU))
    monkeypatch.setattr(cpu, "MIN_SHARED_CELLS", 0)
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(results(*batch, select_backend(CPU)), expected, atol=0, rtol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("lengths", "token", "blank", "message"),
    [
        *(([length], 0, BLANK, "lengths") for length in (-1, 4)),
        ([3, 3], 0, BLANK, "lengths"),
        *(([3], token, BLANK, "tokens") for token in (-1, BLANK, BLANK + 1)),
        *(([3], 0, blank, "blank") for blank in (BLANK - 1, BLANK + 1)),
    ],
)
def test_what_a_kernel_would_read_out_of_bounds_is_refused(lengths, token, blank, message):
    log_probs = Padded(torch.zeros(1, 3, BLANK + 1), torch.tensor(lengths))
    graphs = Graphs.of([Pronunciations([[[token]]])], blank, STARS)
    with pytest.raises(ValueError, match=message):
        otc_loss(log_probs, graphs, select_backend(CPU, "torch"))


def test_the_cpu_takes_numba_and_refuses_cuda():
    assert select_backend(CPU) is select_backend(CPU, "numba")
    with pytest.raises(UserError, match=r"The OTC loss cannot start.*NVIDIA GPUs only"):
        select_backend(CPU, "cuda")


@pytest.mark.parametrize(
    ("right", "wrong", "result"),
    [
        ("+ weights[next]", "", "the gradient"),
        pytest.param("= count;", "= 2 * count;", "the count of stars", marks=pytest.mark.slow),
        pytest.param("move = way + 1", "move = 0", "the best path", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("host_library")
def test_a_wrong_kernel_is_one_warning(tmp_path, monkeypatch, caplog, right, wrong, result):
    (source := tmp_path / "wrong.cu").write_text(
        cuda.PROGRAM.source.read_text().replace(right, wrong)
    )
    programs = [replace(cuda.PROGRAM, source=source)]
    launcher = HostLauncher(build_library(tmp_path / "wrong.so", "-O0", programs=programs))
    loaders = select_backend.loaders | {"cuda": lambda _: cuda.CudaBackend(launcher)}
    select = Selector("OTC loss", loaders, compare_with_torch)
    monkeypatch.setitem(PREFERRED, "cpu", "cuda")
    with caplog.at_level(logging.WARNING):
        assert select(CPU).name == select(CPU).name == "torch"
    [warning] = caplog.messages
    assert warning.startswith("The OTC loss will use its slower torch back end")
    assert f"{result} is off by" in warning
