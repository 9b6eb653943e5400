"""The search over a lexicon's words, against the enumeration of word sequences."""

import math
from itertools import chain, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import ctc_loss

from asrkit.decoding.lexicon_beam import Trie, beam_lexicon
from asrkit.decoding.lm.arpa import read_arpa
from asrkit.decoding.lm.fusion import Fusion
from asrkit.decoding.lm.kneser_ney import arpa_lines
from asrkit.errors import UserError
from asrkit.text.lexicon import Lexicon
from asrkit.types import Padded

EVERYTHING = 10**6
pronunciations = st.lists(
    st.lists(st.sampled_from("AB"), min_size=1, max_size=3), min_size=1, max_size=2
)


def word_sequences(lexicon, frames, words=(), spellings=((),)):
    """Each sequence that fits, with the phones of each choice of pronunciations and silences."""
    pauses = [()] if lexicon.silence is None else [(), (lexicon.silence,)]
    spellings = [x + pause for x, pause in product(spellings, pauses) if len(x + pause) <= frames]
    if spellings:
        yield words, spellings
        for word, own in lexicon.entries.items():
            longer = [(*x, *phones) for x, phones in product(spellings, own)]
            yield from word_sequences(lexicon, frames, (*words, word), longer)


def brute_force(log_probs, trie, lexicon, fusion):
    scores, frames = {}, len(log_probs)
    for words, spellings in word_sequences(lexicon, frames):
        targets = torch.tensor([*chain(*spellings)], dtype=torch.int64)
        copies = log_probs[:, None].expand(-1, len(spellings), -1)
        lengths = [frames] * len(spellings), [*map(len, spellings)]
        score = (-ctc_loss(copies, targets, *lengths, len(lexicon), "none")).logsumexp(0).item()
        numbers = [*map(trie.words.index, words)]
        score += sum(trie.priors[number] for number in numbers)
        if fusion:
            states = fusion.start(1, "cpu")
            for number in [*numbers, -1]:
                weights, targets = fusion.follow(states)
                score, states = score + weights[0, number].item(), targets[:, number]
        if score > -math.inf:
            scores[words] = score
    return scores


def lm_of(folder, lexicon, sentences, case=str):
    words = [case(word) for word in lexicon.entries if word != lexicon.unknown_word]
    lines = arpa_lines([case(text).split() for text in sentences], words, 3)
    (path := folder / "words.arpa").write_text("\n".join(lines))
    return Fusion([(read_arpa(str(path), [*lexicon.entries], are_words=True), 0.8)], 0.3)


def words_in(hypothesis):
    return tuple(word for word, _ in hypothesis.words)


@given(
    entries=st.fixed_dictionaries(dict.fromkeys("xyz", pronunciations)),
    silence=st.sampled_from([None, "SIL"]),
    frames=st.integers(1, 4),
    seed=st.integers(0, 1000),
    with_lm=st.booleans(),
)
def test_a_wide_beam_scores_every_word_sequence(
    tmp_path_factory, entries, silence, frames, seed, with_lm
):
    texts = ["x y x", "x z"]
    lexicon = Lexicon.of(entries, silence).counting(texts)
    fusion = lm_of(tmp_path_factory.getbasetemp(), lexicon, texts) if with_lm else None
    generator = torch.Generator().manual_seed(seed)
    log_probs = (2 * torch.randn(frames, len(lexicon) + 1, generator=generator)).log_softmax(-1)
    trie, batch = Trie(lexicon), Padded.stack([log_probs, log_probs.repeat(2, 1)[: frames + 1]])
    expected = brute_force(log_probs, trie, lexicon, fusion)
    best, _ = beam_lexicon(batch, trie, EVERYTHING, EVERYTHING, fusion)
    found = {words_in(x): x.score for x in (best, *best.runners_up)}
    assert found == pytest.approx(expected, abs=1e-4)
    assert best.score == max(found.values())
    for width in (1, 3):  # a narrow beam loses paths, and still ends on whole words
        narrow, _ = beam_lexicon(batch, trie, width, 1, fusion)
        assert narrow.score <= expected[words_in(narrow)] + 1e-4
        assert all(narrow.tokens[span] in lexicon.entries[word] for word, span in narrow.words)
        assert narrow.frames == sorted(set(narrow.frames))


HOMOPHONES = {
    "!SIL": [["SIL"]],
    "to": [["T", "UW"]],
    "two": [["T", "UW"]],
    "tool": [["T", "UW", "L"]],
    "toolless": [["T", "UW", "L", "L", "AH", "S"]],
    "us": [["AH", "S"]],
}


def search(lexicon, spoken, fusion=None, width=4):
    classes = torch.tensor([[*lexicon.pieces, "-"].index(x) for x in spoken.split()], dtype=int)
    log_probs = (8.0 * torch.eye(len(lexicon) + 1)[classes]).log_softmax(-1)
    return beam_lexicon(Padded.stack([log_probs]), Trie(lexicon), width, 1, fusion)[0]


@pytest.mark.parametrize("commoner", ["to", "two"])
def test_the_commoner_homophone_is_chosen_and_timed_without_silence(commoner):
    lexicon = Lexicon.of(HOMOPHONES, "SIL").counting(["to two us", commoner])
    found = search(lexicon, "SIL - T T UW - SIL AH - S SIL")
    assert [(word, found.frames[span]) for word, span in found.words] == [
        (commoner, [2, 4]),
        ("us", [7, 9]),
    ]
    assert lexicon.decode(found.greedy.tokens) == "T UW AH S"


def test_early_homophones_do_not_fill_the_beam():
    lexicon = Lexicon.of(HOMOPHONES, "SIL").counting(["to two"] * 50)
    assert words_in(search(lexicon, "T UW " * 9 + "T UW L - L AH S"))[9:] == ("toolless",)


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_word_lm_in_either_case_chooses_by_context(tmp_path, case):
    lexicon = Lexicon.of(HOMOPHONES, "SIL")
    fusion = lm_of(tmp_path, lexicon, ["to us two"] * 5, case)
    assert words_in(search(lexicon, "T UW AH S T UW", fusion)) == ("to", "us", "two")


def test_an_lm_of_other_words_is_refused(tmp_path):
    (path := tmp_path / "phones.arpa").write_text("\n".join(arpa_lines([["T"]], "TLSZ", 2)))
    with pytest.raises(UserError, match="n-gram model of words"):
        read_arpa(str(path), [*HOMOPHONES], are_words=True)


@pytest.mark.parametrize("spoken", ["", "- SIL -"])
def test_no_speech_has_no_words(spoken):
    assert search(Lexicon.of(HOMOPHONES, "SIL"), spoken).words == []
