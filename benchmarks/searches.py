"""What a beam, a language model and boosting do for a model, and how well its confidence works.

    python -m benchmarks.searches MODEL TEXT DATA [--rare N] [KEY=VALUE...]

TEXT trains the language model. The words of DATA that TEXT has at most N times are boosted. AUC is
the probability that a right word has a higher confidence than a wrong one. Each KEY=VALUE, such as
lm_weight=0.5, adds a row.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import jiwer
import numpy as np
import yaml

import asrkit
from asrkit.data.index import open_corpus
from asrkit.inference.lm import sentences_in
from asrkit.inference.transcript import Transcript
from benchmarks import processes
from benchmarks.measure import table


def figures(references: list[str], results: list[Transcript], boosted: set[str]) -> list[str]:
    output = jiwer.process_words(references, [result.text for result in results])
    right, wrong, found = [], [], 0
    for result, chunks in zip(results, output.alignments, strict=True):
        for chunk in chunks:
            words = result.words[chunk.hyp_start_idx : chunk.hyp_end_idx]
            (right if chunk.type == "equal" else wrong).extend(word.confidence for word in words)
            found += sum(word.word in boosted for word in words) * (chunk.type == "equal")
    in_references = sum(word in boosted for text in references for word in text.split())
    auc = (np.sign(np.subtract.outer(right, wrong)).mean() + 1) / 2
    return [f"{100 * output.wer:.1f}", f"{found}/{in_references}", f"{auc:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("model", "text", "data"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rare", type=int, default=30)
    options = parser.parse_intermixed_args()
    references = [utterance.text for utterance in open_corpus(options.data)]
    counts = Counter(word for text in sentences_in(options.text) for word in text.split())
    boosted = {word for text in references for word in text.split() if counts[word] <= options.rare}
    rows = [["head", "search", "WER", "boosted words found", "AUC"]]
    with tempfile.TemporaryDirectory() as folder:
        lm, phrases = Path(folder) / "lm.arpa", Path(folder) / "phrases.txt"
        processes.asrkit("lm", options.model, options.text, "-o", lm)
        phrases.write_text("\n".join(sorted(boosted)))
        with_lm, with_boost = {"beam": 4, "lm": lm}, {"beam": 4, "boost": phrases}
        searches = {
            "greedy": {},
            "beam 4": {"beam": 4},
            "with the LM": with_lm,
            "boosted": with_boost,
        }
        for pair in options.keys:
            key, _, value = pair.partition("=")
            searches[pair] = (with_boost if "boost" in key else with_lm) | {
                key: yaml.safe_load(value)
            }
        for head in asrkit.load(options.model).model.heads:
            for name, keys in searches.items():
                results = asrkit.load(options.model, head=head, **keys).transcribe(options.data)
                rows.append([head, name, *figures(references, results, boosted)])
    print(table(rows))


if __name__ == "__main__":
    main()
