"""Write a model for another program, with its tokenizer and a model card.

  onnx          a folder for onnx-asr and sherpa-onnx; it needs asrkit[onnx]
  transformers  a folder for Transformers' Parakeet classes
  nemo          a .nemo file, or a folder with one, for NeMo

examples:
  asrkit export runs/first first-onnx --int8
  asrkit export runs/first first-hf --format transformers decoding.head=ctc
  asrkit export runs/first first.nemo
"""

import argparse
import importlib.util
import logging
from typing import Any

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_a_runs_file
from asrkit.config.composition import split_overrides
from asrkit.errors import UserError
from asrkit.export import FORMAT_NAMES, NEMO, ONNX, RUNTIMES
from asrkit.settings import construct

log = logging.getLogger(__name__)

NEEDS = ("onnx_ir", "onnxruntime", "onnxscript")
KEYS_HELP = """keys:
  decoding.head  transducer, ctc or attention, to write only that head of a hybrid.
                 Transformers has room for one, which is the transducer unless you choose.
                 Only NeMo has room for an attention head, and then for no other."""


def main(arguments: list[str]) -> int:
    options, decoding = parse(arguments)
    refuse_a_runs_file(options.output)  # an export replaces nothing, but a run needs its names

    # These imports are deferred, so that --help answers at once.
    from asrkit.checkpoint.load import load_bundle
    from asrkit.export.formats import FORMATS, Onnx, export_model
    from asrkit.heads import HeadName

    def read_keys(head: HeadName | None) -> str | None:
        return head

    head = construct(read_keys, decoding, "decoding")
    runtimes = [options.runtime] if options.runtime else RUNTIMES
    target = Onnx(runtimes, options.int8) if options.format == ONNX else FORMATS[options.format]
    bundle = load_bundle(options.model, trust_code=options.trust_code)
    export_model(bundle, options.output, target, head)
    log.info("Wrote %s, for %s.", options.output, target.reader)
    return 0


def parse(arguments: list[str]) -> tuple[argparse.Namespace, Any]:
    usage = "MODEL OUT [--format F] [--int8] [--runtime NAME] [decoding.head=HEAD]"
    parser = Parser("export", __doc__, usage)
    parser.epilog = KEYS_HELP
    parser.add_argument("model", metavar="MODEL", help="as for `asrkit transcribe`")
    meaning = "a new or empty folder, or a new .nemo file"
    parser.add_argument("output", metavar="OUT", type=user_path, help=meaning)
    parser.add_argument("--format", choices=FORMAT_NAMES, help="onnx, unless OUT ends in .nemo")
    parser.add_argument("--int8", action="store_true", help="quantise an ONNX export")
    parser.add_argument("--runtime", choices=RUNTIMES, help="an ONNX export only for this one")
    parser.add_trust_code()
    rest, config = split_overrides(arguments, "export")
    options = parser.parse_intermixed_args(rest)
    options.format = options.format or (NEMO if options.output.suffix == ".nemo" else ONNX)
    if options.format != ONNX:
        if options.int8 or options.runtime:
            flag = "--int8" if options.int8 else "--runtime"
            parser.error(f"{flag} is only for --format onnx, and this export is {options.format}")
    elif missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        raise UserError(
            f"Exporting to ONNX needs asrkit's onnx extra. Run: pip install {' '.join(missing)}"
        )
    return options, config["decoding"]
