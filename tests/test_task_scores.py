"""BLEU, chrF and error rates by language pair, held to sacrebleu and jiwer."""

import random

import jiwer
import pytest
import sacrebleu

from asrkit.metrics.tasks import NO_PAIR, Pair, TaskScores
from asrkit.metrics.translation import bleu_tokenizer

WORDS = {
    "en": ["one", "two", "Three", "four,", "five."],
    "de": ["eins", "zwei", "Drei", "fünf,", "zwölf."],
    "fr": ["un", "deux", "Trois", "l'été", "huit !"],
    "zh": ["一", "二", "三个", "USB", "。"],
    "ja": ["いち", "に", "さん", "四", "。"],
}
TOKENIZERS = {"de": "13a", "fr": "13a", "zh": "zh", "ja": "char"}


def rows_in(*languages):
    """A few of the references and hypotheses are empty."""
    draw, rows = random.Random(0), []
    for language in 30 * languages:
        words, space = WORDS[language], "" if language in ("zh", "ja") else " "
        reference = draw.choices(words, k=draw.randrange(12))
        kept = reference[draw.randrange(2) :]
        hypothesis = [draw.choice(words) if draw.random() < 0.2 else word for word in kept]
        rows.append((Pair("en", language), space.join(reference), space.join(hypothesis)))
    return rows


def sides(rows):
    return [row[2] for row in rows], [[row[1] for row in rows]]


@pytest.mark.parametrize("parts", [1, 2, 7, 200])
def test_each_pair_scores_as_the_libraries_do_however_the_rows_are_split(parts):
    rows = rows_in(*WORDS)
    scores = TaskScores.joined(TaskScores.of(rows[part::parts]) for part in range(parts))
    assert [*map(str, scores.pairs)] == ["en-en", "en-de", "en-fr", "en-ja", "en-zh"]
    for pair in scores.pairs:
        hypotheses, references = sides([row for row in rows if row[0] == pair])
        assert scores.errors[pair].words.rate == pytest.approx(jiwer.wer(references[0], hypotheses))
        if pair.translates:
            quality, tokenizer = scores.qualities[pair], TOKENIZERS[pair.target_lang]
            bleu = sacrebleu.corpus_bleu(hypotheses, references, tokenize=tokenizer)
            assert 0 < quality.bleu == bleu.score < 100
            assert quality.chrf == sacrebleu.corpus_chrf(hypotheses, references).score
            assert f"tok:{tokenizer}|" in quality.bleu_signature
    assert scores.main == scores.errors[Pair("en", "en")]
    assert scores.quality.bleu_signature.count("tok:") == 3


def test_all_translations_are_one_corpus_without_the_transcripts():
    rows = rows_in("en", "de", "fr")
    texts = sides([row for row in rows if row[0].translates])
    quality = TaskScores.of(rows).quality
    assert quality.bleu == sacrebleu.corpus_bleu(*texts).score
    assert quality.chrf == sacrebleu.corpus_chrf(*texts).score


def test_sets_of_one_task():
    translated = TaskScores.of(rows_in("de", "fr"))
    assert translated.main.utterances == 60
    plain = TaskScores.of([(NO_PAIR, "a b", "a")])
    assert (plain.pairs, plain.quality, plain.main.words.rate) == ([], None, 0.5)
    silent = TaskScores.of([(Pair("en", "de"), "eins", "")]).quality
    assert (silent.bleu, silent.chrf) == (0, 0)


def test_a_region_does_not_change_the_tokenizer():
    assert [*map(bleu_tokenizer, ["zh-CN", "ja_JP", "pt-BR", "ko"])] == ["zh", "char", "13a", "13a"]
