"""Read every row of DATA and its audio, and report each fault by file and line.

It exits with 1 if it finds any. What it accepts will train.
Rows that a filter drops are counted, and are no fault.

examples:
  asrkit check train.jsonl dev.jsonl --model runs/first
  asrkit check pseudo.jsonl filter.min_confidence=0.95 --write-good train.jsonl
"""

import json
from contextlib import nullcontext
from dataclasses import dataclass

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite
from asrkit.config.composition import split_overrides
from asrkit.config.features import (
    PRECOMPUTED,
    chosen_front_end,
    refuse_other_front_end,
    refuse_waveform_keys,
)
from asrkit.data.options import READ_KEYS_HELP, ReadKeys
from asrkit.files import atomic_write
from asrkit.logs import printable
from asrkit.settings import CountOrZero, NonNegative, Positive, construct

KEYS_HELP = f"""keys:
  filter.min_confidence  drop rows whose confidence is lower, from 0 to 1
  filter.max_wer       or whose wer is higher, such as 0.2; filter.max_cer likewise
  filter.min_chars_per_second, filter.max_chars_per_second  bound the speaking rate
  features=precomputed check DATA's stored features, and not its audio; --model knows by itself
  data.min_duration    training drops shorter utterances (0.1 s)
  data.max_duration    and longer ones (30 s)
  data.keep_empty_text rows with no text are no fault (false)
  data.num_workers     processes that read audio (one a core)
{READ_KEYS_HELP}"""


@dataclass(frozen=True)
class DataConfig(ReadKeys):
    min_duration: NonNegative
    max_duration: Positive
    num_workers: CountOrZero | None
    keep_empty_text: bool


def main(arguments: list[str]) -> int:
    usage = "DATA... [--json] [--model MODEL] [--write-good FILE] [KEY=VALUE...]"
    parser = Parser("check", __doc__, usage)
    parser.epilog = KEYS_HELP
    parser.add_argument("data", metavar="DATA", nargs="+", help="a corpus in any format")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each DATA")
    parser.add_argument("--model", help="also check each row's text and prompt against this model")
    parser.add_trust_code()
    parser.add_argument(
        "--write-good",
        metavar="FILE",
        type=user_path,
        help="write the usable rows that pass the filters as a NeMo manifest",
    )
    rest, config = split_overrides(arguments, "check")
    options = parser.parse_intermixed_args(rest)
    if output := options.write_good:
        refuse_to_overwrite(output, filter(None, [*options.data, options.model]))

    data = construct(DataConfig, config["data"], "data")

    # These imports are deferred, so that --help answers at once.
    from asrkit.data.validation.check import Checker
    from asrkit.data.validation.filters import Filters
    from asrkit.data.validation.report import check_corpus
    from asrkit.data.workers import usable_cores

    filters = construct(Filters, config["filter"], "filter")
    tokenizer = frame_seconds = model_format = prompter = None
    front_end = chosen_front_end(config)
    if options.model is not None:
        from asrkit.checkpoint.load import load_bundle  # loads torch
        from asrkit.heads import shortest_token_seconds
        from asrkit.inference.stored_features import format_of_model

        bundle = load_bundle(options.model, trust_code=options.trust_code)
        tokenizer, frame_seconds = bundle.tokenizer, shortest_token_seconds(bundle.model)
        prompter = bundle.prompter()
        refuse_other_front_end(front_end, bundle.config)
        if bundle.model.precomputed:
            model_format = format_of_model(bundle.model.precomputed)
    if features := front_end == PRECOMPUTED or model_format is not None:
        refuse_waveform_keys(config["data"])
    checker = Checker(
        data.min_duration,
        data.max_duration,
        tokenizer,
        frame_seconds,
        data.channels,
        data.keep_empty_text,
        features,
        model_format,
        prompter,
        filters,
    )
    workers = usable_cores() if data.num_workers is None else data.num_workers
    faulty = False
    with atomic_write(output) if output else nullcontext() as good:
        for path in options.data:
            report = check_corpus(path, checker, workers, good, **data.read_keys())
            text = json.dumps(report.as_json()) if options.json else printable(str(report))
            print(text, flush=True)
            faulty |= bool(report.problems)
    return int(faulty)
