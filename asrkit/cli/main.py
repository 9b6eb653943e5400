"""`asrkit COMMAND`: find the command, run it, and turn its outcome into an exit code."""

import importlib
import logging
import sys
import time
import traceback

from asrkit import __version__
from asrkit.distributed.environment import is_command_line, launched_world, prepare_environment
from asrkit.errors import (
    BROKEN_JOB,
    BROKEN_PIPE,
    INTERRUPTED,
    USER_ERROR,
    JobFailed,
    Preempted,
    UserError,
    did_you_mean,
)
from asrkit.logs import log_to_stderr
from asrkit.memory import free_memory, is_out_of_memory, out_of_memory
from asrkit.standard_streams import guard_standard_streams

log = logging.getLogger(__name__)

COMMANDS = {
    "demo": "train, score and use a small model on the speech that comes with asrkit",
    "train": "train a model, or resume the run in run_dir",
    "finetune": "fine-tune a pretrained model, such as a .nemo file",
    "evaluate": "score a model on data that has transcripts",
    "score": "score hypotheses from any system, or compare two systems",
    "transcribe": "turn audio into text",
    "segment": "cut long recordings into training utterances, with or without a transcript",
    "align": "time each word of a transcript, by forced alignment",
    "lm": "build an n-gram language model, for shallow fusion",
    "check": "find every fault in a corpus",
    "prepare": "download LibriSpeech or AN4, and write its manifests",
    "shard": "write a corpus as tar shards",
    "average": "average the weights of several models",
    "export": "write a model for ONNX runtimes, Transformers or NeMo",
    "doctor": "check the installation, the device and the loss",
}
SHARED_BY_RANKS = ("train", "finetune", "evaluate", "transcribe", "segment", "align")
HARDLY_ANY_MEMORY = 2**25  # bytes; imports and threads then fail with errors of any kind
HELP = "\n".join(
    [
        "usage: asrkit COMMAND ...\n\nTrain and use conformer speech recognisers.\n\ncommands:",
        *(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()),
        "\n`asrkit COMMAND --help` shows its arguments and an example.",
    ]
)


def main() -> int:
    guard_standard_streams()
    log_to_stderr()
    prepare_environment()
    token = is_command_line.set(True)
    try:
        try:
            return run(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except JobFailed as error:
        log.error("%s", error)
        return BROKEN_JOB
    except UserError as error:
        log_once(logging.ERROR, str(error))
        return USER_ERROR
    except Preempted:
        log_once(logging.INFO, Preempted.MESSAGE)
        return Preempted.CODE
    except KeyboardInterrupt:
        log.info("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        return BROKEN_PIPE
    except Exception as error:  # Python's own code, 1, here means that some inputs failed
        if is_out_of_memory(error) or free_memory() < HARDLY_ANY_MEMORY:
            # Not by the log, whose first message needs memory to import tqdm.
            print(f"error: {out_of_memory(error)}", file=sys.stderr)
            return USER_ERROR
        traceback.print_exc()
        return BROKEN_JOB
    finally:
        is_command_line.reset(token)


def log_once(level: int, message: str) -> None:
    """Log on rank zero only: an error that gets here, such as a misspelt key, is on all ranks."""
    if launched_world().rank == 0 or not set(sys.argv[1:2]) & set(SHARED_BY_RANKS):
        log.log(level, "%s", message)
    else:
        time.sleep(2)  # or the launcher might end rank 0 before it has logged


def run(arguments: list[str]) -> int:
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"asrkit {__version__}" if command == "--version" else HELP)
        return 0
    if command not in COMMANDS:
        hint = did_you_mean(command, COMMANDS)
        raise UserError(f"There is no command {command}.{hint} Commands: {', '.join(COMMANDS)}.")
    # Imported only now, so that each command loads just what it uses.
    return importlib.import_module(f"asrkit.cli.commands.{command}").main(rest)
