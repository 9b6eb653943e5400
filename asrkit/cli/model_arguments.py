"""What `evaluate`, `transcribe` and `align` share: MODEL, its inputs, and KEY=VALUE overrides."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.cli.console import Parser
from asrkit.config.composition import split_overrides
from asrkit.config.overrides import exists
from asrkit.data.options import READ_KEYS_HELP, read_keys
from asrkit.distributed.launch import Job, launch
from asrkit.errors import UserError
from asrkit.files import expand_home, is_stream
from asrkit.logs import log_to_stderr
from asrkit.memory import is_out_of_memory
from asrkit.settings import flatten
from asrkit.urls import is_url, redacted

if TYPE_CHECKING:
    from asrkit.data.corpus import Corpus
    from asrkit.distributed.collectives import Ranks
    from asrkit.inference.recognizer import Recognizer

KEYS_HELP = f"""keys:
  decoding.head        transducer, attention or ctc (the one that validated better, or the first)
  decoding.source_lang the speech's language, for a model that takes a prompt, such as a Canary
  decoding.target_lang the text's language; another than source_lang asks for a translation
  decoding.pnc         punctuation and capitals, yes or no. The prompt's other keys are task, itn,
                       timestamp, diarize, emotion and decodercontext. A row's own fields come first
  decoding.beam        the beam size, where 1 is greedy; decoding.nbest lists more texts in jsonl
  decoding.lm          an ARPA file from `asrkit lm`, for shallow fusion; see lm_weight
  decoding.boost       a file of phrases to boost; see boost_weight
  decoding.rescore     rank CTC's beam again with the attention head; see rescore_weight
  decoding.window      the longest chunk of long audio, in seconds (what the model trained on)
  decoding.agc         raise a quiet speaker's turns (true)
  decoding.cuda_graphs for greedy transducer search on a GPU (false)
  decoding.stream      cache-aware streaming, with a model trained for it; see lookahead
  data.batch_duration  padded seconds of audio in a batch (200)
  data.num_workers     processes that load audio (0)
{READ_KEYS_HELP}
  trainer.accelerator  auto, cpu or gpu
  trainer.devices      how many to shard the input across, or GPU numbers as [0,2]
  trainer.precision    32, int8 (the fastest on a CPU), bf16-true, bf16-mixed, 16-mixed or auto"""


def parse(
    parser: Parser, arguments: list[str], inputs: str, meaning: str, config_name: str = "inference"
) -> argparse.Namespace:
    """Parse into `model`, `inputs`, `config` and the parser's own options."""
    parser.epilog = KEYS_HELP + (parser.epilog or "")
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=expand_home,
        help="a Hugging Face id, a model file (.safetensors, .ckpt, .nemo) or a model's folder",
    )
    parser.add_argument("inputs", metavar=inputs, nargs="+", help=meaning)
    parser.add_trust_code()
    rest, config = split_overrides(arguments, config_name)
    options = parser.parse_intermixed_args(rest)
    options.config = config
    return options


def reader_keys(options: argparse.Namespace, recognizer: "Recognizer") -> dict[str, Any]:
    """The keys that `open_corpus` and `open_input` take."""
    return read_keys(options.config["data"]) | {"features": bool(recognizer.model.precomputed)}


def open_inputs(
    options: argparse.Namespace, recognizer: "Recognizer", **keys: Any
) -> list["Corpus"]:
    """Each INPUT. `keys` are of `ReadOptions`."""
    # These imports are deferred, so that --help answers at once.
    from asrkit.data.corpus import Corpus
    from asrkit.data.index import open_input
    from asrkit.data.readers.audio_files import has_audio_suffix
    from asrkit.data.records import Utterance
    from asrkit.data.storage.paths import RemotePath

    def opened(path: str) -> Corpus:
        is_one_file = has_audio_suffix(redacted(path)) and not {*"{*"} & {*redacted(path)}
        if is_one_file and not (RemotePath(path).exists() if is_url(path) else exists(path)):
            missing = Utterance(redacted(path), path, path, 0, duration=0.0)
            return Corpus.of([missing])  # it fails alone
        return open_input(path, **reader_keys(options, recognizer), **keys)

    return [*map(opened, options.inputs)]


def paths_read(options: argparse.Namespace) -> list[str]:
    """MODEL, the inputs, and the files that keys name."""
    keys = flatten(options.config)
    files = [keys.get(key) for key in ("decoding.lm", "decoding.boost", "scoring.substitutions")]
    return [options.model, *options.inputs, *(file for file in files if isinstance(file, str))]


Command = Callable[[argparse.Namespace, "Recognizer"], int]


def run_with_recognizer(
    command: Command, options: argparse.Namespace, *, cuts: bool = True, resumes: bool = False
) -> int:
    """On every rank, each with a recognizer for its shard of the input.

    `cuts` says whether the command cuts long audio, and so whether `decoding.window` saves memory.
    With `resumes`, what is decoded is kept beside `options.output` until the command has returned,
    and a stop signal pre-empts the job.
    """
    output = options.output if resumes else None
    work = partial(_on_rank, command, options, cuts, output)
    resumable = output is not None and not is_stream(output)
    job = Job(work, log_to_stderr, "asrkit.inference.config", resumable, uses_nccl=False)
    return launch(job, options.config["trainer"])


def _on_rank(
    command: Command, options: argparse.Namespace, cuts: bool, output: Path | None, ranks: "Ranks"
) -> int:
    from asrkit.inference.config import configured_recognizer  # loads torch
    from asrkit.inference.resuming.journal import resuming

    timed = vars(options).get("format", "txt") not in ("txt", "manifest")
    recognizer = configured_recognizer(
        options.model, options.config, ranks, trust_code=options.trust_code, timed=timed
    )
    try:
        with resuming(recognizer, output):
            return command(options, recognizer)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(_less_memory(recognizer, cuts)) from error


def _less_memory(recognizer: "Recognizer", cuts: bool) -> str:
    """What to change, among the keys that have an effect on this command."""
    decoding, remedies = recognizer.decoding, []
    if not decoding.stream:
        remedies.append(f"lower data.batch_duration (now {recognizer.batch_duration:g})")
    if not cuts:
        remedies.append("cut the longest utterances, whose memory grows faster than their length")
    elif not decoding.stream:
        remedies.append(f"lower decoding.window (now {recognizer.window:g})")
    if (beam := recognizer.method.beam) > 1:
        remedies.append(f"lower decoding.beam (now {beam})")
    remedies.append("give the job more memory")
    return f"Out of memory with the model on {recognizer.device}. To fit, {', or '.join(remedies)}."
