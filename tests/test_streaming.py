import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import asrkit
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.inference.options import Decoding
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.stream import Stream
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Padded
from tests.helpers import assert_refused, micro_model

TOKENIZER = SentencePieceTokenizer.train(
    ["ab, c. a b c"], kind="char", size=5
).attaching_punctuation()


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "nemo/fastconformer_streaming.nemo"


def talkative(*overrides):
    keys = "encoder=streaming", "model.encoder.layers=2", *overrides
    model = micro_model(*keys, vocabulary_size=len(TOKENIZER)).requires_grad_(False)
    for layer in (model.ctc.output, model.transducer.joint.output):
        layer.weight.mul_(10), layer.bias.zero_()
    return ModelBundle(model, TOKENIZER, {})


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.encoder.contexts=[[5,0]]", "+model.features.reflect=true"],
        ["model.encoder.contexts=[[7,2]]", "heads=tdt_ctc", "predictor=stateless"],
        [
            "model.encoder.contexts=[[0,1]]",
            "model.encoder.subsampling=4",
            "model.features.normalize=false",
            "model.encoder.separable_subsampling=false",
            "model.encoder.convolution_norm=batch",
            "model.features.hop_seconds=0.02",
        ],
    ],
)
@settings(max_examples=15)
@given(
    st.integers(0, 20_000),
    st.lists(st.integers(0, 20_000), max_size=12),
    st.sampled_from(["ctc", "transducer"]),
)
def test_any_split_gives_the_offline_states_and_words(overrides, length, cuts, head):
    bundle, states = talkative(*overrides), []
    audio = np.random.default_rng(length).standard_normal(length, np.float32) / 10
    stream = Stream(bundle, head, 16000)
    search = stream.search.add
    stream.search.add = lambda chunk: (states.append(chunk), search(chunk))
    for chunk in np.split(audio, sorted(cuts)):
        assert stream.feed(chunk) == TOKENIZER.decode(stream.search.found.tokens)
    streamed = stream.finish()
    offline = Recognizer(bundle, torch.device("cpu"), Decoding(head=head))
    [expected] = offline.transcribe([audio], sample_rate=16000)
    assert [(w.word, w.start, w.end) for w in streamed.words] == [
        (w.word, w.start, w.end) for w in expected.words
    ]
    if length >= 800:
        [whole] = bundle.model(Padded.stack([torch.from_numpy(audio)])).unbind()
        torch.testing.assert_close(torch.cat(states), whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize("head", ["transducer", "ctc"])
@pytest.mark.parametrize(
    "lookahead", [13, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 1, 0))]
)
def test_nemos_model_streams_the_digits_as_it_transcribes_them(
    cli, model, test_data, lookahead, head
):
    arguments = (
        "transcribe",
        model,
        test_data / "digits/dev",
        f"decoding.lookahead={lookahead}",
        f"decoding.head={head}",
    )
    offline, streamed = cli(*arguments), cli(*arguments, "decoding.stream=true")
    assert (streamed.returncode, streamed.stdout) == (0, offline.stdout)
    assert len(streamed.stdout.split()) > 200


def test_text_comes_before_the_end_and_sooner_with_less_lookahead(model, test_data):
    utterance = max(open_corpus(str(test_data / "digits/dev")), key=lambda u: u.duration)
    pcm = (load_audio(utterance, 8000) * 2**15).astype(np.int16)
    waits = []
    for lookahead in (13, 1):
        stream = asrkit.load(model, lookahead=lookahead).stream(sample_rate=8000)
        texts = [stream.feed(pcm[start : start + 80]) for start in range(0, len(pcm), 80)]
        waits.append(texts.count("") / 100)
        assert stream.finish().text.startswith(texts[-1])
        with pytest.raises(asrkit.UserError, match="has finished"):
            stream.feed(pcm)
    assert waits[1] < waits[0] < 1.3 < utterance.duration


@pytest.mark.parametrize(
    ("name", "keys", "phrase"),
    [
        ("hybrid", ["decoding.stream=true"], "encoder=streaming"),
        ("hybrid", ["decoding.lookahead=1"], "Leave it out"),
        ("streaming", ["decoding.lookahead=2"], "[13, 6, 1, 0]"),
        ("streaming", ["decoding.stream=true", "decoding.beam=4"], "beam is not offered"),
    ],
)
def test_what_cannot_stream_is_refused(cli, test_data, name, keys, phrase):
    model = test_data / f"nemo/fastconformer_{name}.nemo"
    assert_refused(cli("transcribe", model, test_data / "digits/dev", *keys), phrase)


@pytest.mark.parametrize(
    "chunk", [np.zeros((2, 100)), np.full(9, np.nan), bytearray(8), np.full(9, 1e30)]
)
def test_a_bad_chunk_is_refused_and_the_stream_goes_on(chunk):
    stream = Stream(talkative(), "ctc", 16000)
    with pytest.raises(asrkit.UserError):
        stream.feed(chunk)
    stream.feed(np.sin(np.arange(9000.0))[:, None])
    assert stream.finish().text


def test_text_without_spaces_is_settled_as_it_grows():
    stream = Stream(talkative(), "ctc", 16000)
    for token in TOKENIZER.encode("a " + "abc" * 50 + " b, a"):
        stream.search.emit(token, 0, 0.0)
        assert stream.feed(np.zeros(0)) == TOKENIZER.decode(stream.search.found.tokens)
        assert stream.spelt - stream.settled < 40
