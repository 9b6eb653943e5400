"""Reading a lexicon, looking words up in it, and the phone error rate."""

import json
import pickle
from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from asrkit.errors import UserError
from asrkit.metrics.phones import PhoneErrors
from asrkit.text.lexicon import Lexicon
from asrkit.text.tokenizer import load_tokenizer
from asrkit.training.targets.lexicon import read_lexicon
from asrkit.types import Pronunciations

PLAIN = "!SIL SIL\n<UNK> SPN\nONE W AH N\nONE HH W AH N\nWON W AH N\nA AH\n"
ALIGN = """<eps> <eps> SIL\n!SIL !SIL SIL_S\n<oov> <oov> SPN_S\nONE ONE W_B AH_I N_E
ONE ONE HH_B W_I AH_I N_E\nWON WON W_B AH_I N_E\nA A AH_S\n"""
WORDS = PLAIN.split("\n", 2)[2]
FORMS = {
    "plain": {"lexicon.txt": PLAIN},
    "windows": {"lexicon.txt": "\ufeff" + PLAIN.replace(" ", "\t").replace("\n", " \r\n\r\n")},
    "commented": {"lexicon.txt": "# Source: our own\n" + PLAIN},
    "repeated": {"lexicon.txt": PLAIN + PLAIN},
    "probabilities": {
        "lexiconp.txt": "!SIL 1 SIL\nONE 1 W AH N\nONE 5E-02 HH W AH N\nWON 1.0 W AH N\nA 1 AH\n"
    },
    "silence probabilities": {
        "lexicon.txt": "!SIL SIL\nONE\t0.99\t0.2\t1.1\t1.0\tW AH N\nONE\t1\tHH W AH N\nA\tAH\n"
    },
    "disambiguated": {"lexicon.txt": PLAIN.replace(" N\n", " N #1\n") + "<star> <star>\n#0 #0\n"},
    "cmudict": {
        "lexicon.txt": ";;; a comment\nONE  W AH N\nONE(2)  HH W AH N # old\nWON W AH N\nA AH\n",
        "optional_silence.txt": "SIL\n",
    },
    "icefall": {"lexicon.txt": WORDS, "tokens.txt": "<eps> 0\nAH 1\nSIL 2\n<star> 3\n#0 4\n"},
    "kaldi lang": {
        "phones/align_lexicon.txt": ALIGN,
        "phones/word_boundary.txt": "SIL nonword\nAH_S singleton\n",
        "phones/optional_silence.txt": "SIL\n",
        "oov.txt": "<oov>\n",
    },
}


def read(folder, files, **options):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return read_lexicon(str(folder), **options)


def spelt(lexicon, text):
    words = lexicon.pronunciations(text).words
    return [[" ".join(lexicon.pieces[x] for x in phones) for phones in own] for own in words]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_phones(tmp_path, form):
    lexicon = read(tmp_path, FORMS[form])
    assert lexicon.pieces == ["AH", "HH", "N", "SIL", "SPN", "W"]
    assert spelt(lexicon, "ONE TEN A") == [["W AH N", "HH W AH N"], ["SPN"], ["AH"]]
    assert spelt(lexicon, "<unk> [noise]") == [["SPN"]]
    assert lexicon.pronunciations("ONE").silence == 3
    assert lexicon.encode_known("ONE TEN A") == [5, 0, 2, 4, 0]


def test_digits_and_marks_may_be_phones(tmp_path):
    lexicon = read(tmp_path, {"lexicon.txt": "eux 2\nun 1 n\nhat h { t\nab a # b\n"})
    assert spelt(lexicon, "eux un hat ab") == [["2"], ["1 n"], ["h { t"], ["a # b"]]
    assert lexicon.silence is None


def test_the_silence_can_be_named_or_left_out(tmp_path):
    assert read(tmp_path, FORMS["plain"], silence=None).silence is None
    named = read(tmp_path, FORMS["plain"], silence="sp")
    assert named.pieces[named.silence] == "sp"
    for mistyped, meant in ("None", "null"), ("sil", "SIL"):
        with pytest.raises(UserError, match=f"mean tokenizer.silence={meant}"):
            read(tmp_path, FORMS["plain"], silence=mistyped)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"lexicon.txt": "A AH\nONE\n"}, "lexicon.txt:2: 'ONE' has no phones"),
        ({"lexicon.txt": "A AH\nONE <eps>\n"}, "lexicon.txt:2: <eps> is no phone"),
        ({"lexicon.txt": "A AH 0.5\n"}, "lexicon.txt:1: 0.5 is no phone"),
        ({"lexiconp.txt": "A 1.0 AH\nONE nan W AH N\n"}, ":2: 'ONE' has no probability"),
        ({"lexicon.txt": "\n"}, "it has no words"),
        ({"lexicon.txt": "<eps> 0\nA 1\nONE 2\n"}, "symbol table"),
        ({"lexicon.txt": "A\tAH\nNEW YORK\tN UW Y AO R K\n"}, ":2: 'NEW YORK' before the tab"),
        ({"lexicon.txt": "".join(f"w{n} /{n}/\n" for n in range(10_001))}, "spaces between the"),
        ({"words.txt": "A 1\n"}, "has none of lexicon.txt"),
    ],
)
def test_bad_lexicons_are_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)


def test_case_and_punctuation_count_only_where_the_lexicon_has_them():
    words = ["us", "US", "'em", "e.g.", "well-known", "one", "[laugh]"]
    lexicon = Lexicon.of({word: [["A"]] for word in words})
    text = 'US us Us \'em, - e.g. "Well-known." one-one [laugh] [door slam] <unk> ten!'
    expected = "US us us 'em e.g. well-known one one [laugh] <unk> <unk>"
    assert lexicon.words_in(text) == expected.split()
    assert lexicon.unknown_characters(text) == {"ten": 1}


@pytest.mark.parametrize(
    ("words", "text", "written"),
    [
        ("ONE", "One, one", "one one"),
        ("one", "ONE", "ONE"),
        ("Haus ein", "EIN HAUS", "ein Haus"),
        ("ILIK İKİ", "ılık iki", "ılık iki"),
    ],
)
def test_a_lexicon_in_one_case_takes_that_of_the_text(words, text, written):
    lexicon = Lexicon.of({word: [["A"]] for word in words.split()}).in_case_of([text])
    assert lexicon.words_in(text) == written.split()


def test_it_is_stored_whole_and_damage_is_found(tmp_path):
    lexicon = read(tmp_path, FORMS["plain"]).counting(["ONE A ONE TEN"])
    for copy in load_tokenizer("lexicon", lexicon.serialized), pickle.loads(pickle.dumps(lexicon)):
        assert copy.counts == {"ONE": 2, "A": 1, "<UNK>": 1}
        assert copy.pronunciations("ONE TEN") == lexicon.pronunciations("ONE TEN")
    stored = json.loads(lexicon.serialized)
    damages = [{"entries": stored["entries"] | {"A": x}} for x in ([], [[]], [[6]], [[1.0]])]
    for damage in [*damages, {"silence": -1}, {"unknown_word": "X"}, {"counts": {"A": -9}}]:
        with pytest.raises(ValueError, match="not valid"):
            load_tokenizer("lexicon", json.dumps(stored | damage).encode())


def test_the_form_that_model_files_of_version_2_hold_still_opens():
    stored = b"""{"pieces":["AH","EY","SIL","SPN"],"entries":{"a":[[0],[1]],"<unk>":[[3]]},
        "unknown_word":"<unk>","silence":2,"counts":{"a":7},"source":"00"}"""
    lexicon = load_tokenizer("lexicon", stored)
    assert lexicon.pronunciations("a b") == Pronunciations([[[0], [1]], [[3]]], silence=2)
    assert lexicon.counts == {"a": 7}


phones = st.lists(st.integers(0, 3), min_size=1, max_size=3)


@given(st.lists(st.lists(phones, min_size=1, max_size=3), max_size=4), st.lists(st.integers(0, 3)))
def test_phone_errors_are_those_of_the_closest_pronunciation(words, hypothesis):
    references = [[x for x in chain(*choice) if x] for choice in product(*words)]
    spoken = [x for x in hypothesis if x]
    errors, length = min((Levenshtein.distance(x, spoken), -len(x)) for x in references)
    found = PhoneErrors.between(Pronunciations(words, silence=0), hypothesis)
    assert found == PhoneErrors(errors, -length)


def test_icefalls_lang_folder_gives_icefalls_phones(test_data, tmp_path):
    arrays = np.load(test_data / "otc/otc.npz")
    files = {f"{name}.txt": "\n".join(arrays[f"phone_{name}"]) for name in ("lexicon", "tokens")}
    lexicon = read(tmp_path, files)
    tokens = [line.split()[0] for line in arrays["phone_tokens"]]
    assert lexicon.pieces == tokens[1 : tokens.index("<star>")]
    assert lexicon.pieces[lexicon.silence] == "SIL"
