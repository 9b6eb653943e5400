from hypothesis import given
from hypothesis import strategies as st

from asrkit.metrics.error_counts import ErrorCounts, Score

texts = st.lists(st.sampled_from(["a", "b", "ab", "A"]), max_size=6).map(" ".join)


def edit_distance(left, right):
    row = list(range(len(right) + 1))
    for i, a in enumerate(left, start=1):
        above, row = row, [i]
        for j, b in enumerate(right, start=1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    return row[-1]


def test_each_kind_of_error():
    score = Score.between(["one two three", "four", ""], ["one Two three", "", "uh uh"])
    assert score.words == ErrorCounts(
        substitutions=1, deletions=1, insertions=2, reference_length=4
    )


def test_the_rate_is_of_the_corpus_and_not_a_mean_of_utterances():
    assert (Score.between(["a"], ["b"]) + Score.between(["a b c"], ["a  b\tc"])).words.rate == 0.25


@given(st.lists(st.tuples(texts, texts), max_size=5))
def test_errors_are_edit_distances_however_they_are_batched(pairs):
    whole = Score.between([r for r, _ in pairs], [t for _, t in pairs])
    assert whole == sum((Score.between([r], [t]) for r, t in pairs), Score())
    assert whole.words.errors == sum(edit_distance(r.split(), t.split()) for r, t in pairs)
    assert whole.characters.errors == sum(edit_distance(r, t) for r, t in pairs)
    assert whole.words.reference_length == sum(len(r.split()) for r, _ in pairs)
