"""Average the weights of models. A run folder on its own stands for the models in its top/.

examples:
  asrkit average runs/first -o runs/first/average.safetensors
  asrkit average nvidia/parakeet-ctc-0.6b runs/tuned --weights 0.3,0.7 -o mixed.safetensors
"""

import argparse
import logging
import math
from pathlib import Path

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite
from asrkit.files import expand_home

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = Parser("average", __doc__, "MODEL... -o FILE [--best K] [--weights W,W...]")
    parser.add_argument(
        "models", metavar="MODEL", nargs="+", type=expand_home, help="models, or one run folder"
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=user_path, required=True)
    parser.add_argument("--best", metavar="K", type=int, help="only the run's K best")
    parser.add_argument(
        "--weights",
        metavar="W,W...",
        type=positive_numbers,
        help="one for each model, in their order or a run's best first; scaled to a sum of 1",
    )
    parser.add_trust_code()
    options = parser.parse_intermixed_args(arguments)
    output, models = options.output, options.models
    folder = Path(models[0])
    if output.suffix != ".safetensors":
        parser.error(f"{output} will be a model file, so end its name in .safetensors")

    # These imports are deferred, so that --help answers at once.
    from asrkit.checkpoint.average import average, best_of_run
    from asrkit.checkpoint.load import is_transformers_folder
    from asrkit.checkpoint.model_file import write_model_file

    is_run = len(models) == 1 and folder.is_dir() and not is_transformers_folder(folder)
    if options.best is not None and (not is_run or options.best < 1):
        parser.error("--best takes 1 or more, and one run folder")
    if is_run:
        models = best_of_run(folder, options.best, trust_code=options.trust_code)
    weights = options.weights or [1.0] * len(models)
    if len(weights) != len(models):
        parser.error(
            f"--weights has {len(weights)} numbers, and needs one for each of "
            f"{', '.join(map(str, models))}"
        )
    refuse_to_overwrite(output, models, text=False)
    write_model_file(average(models, trust_code=options.trust_code, weights=weights), output)
    if options.weights:
        parts = zip(models, weights, strict=True)
        models = [f"{model} ({weight / sum(weights):.3g})" for model, weight in parts]
    log.info("Wrote %s, the mean of %s", output, ", ".join(map(str, models)))
    return 0


def positive_numbers(text: str) -> list[float]:
    refusal = argparse.ArgumentTypeError(f"give numbers above 0, such as 0.3,0.7, not {text!r}")
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        raise refusal from None
    if min(numbers) <= 0 or not math.isfinite(sum(numbers)):
        raise refusal
    return numbers
