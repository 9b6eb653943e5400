"""A model of canary-180m-flash's size on the CPU, beside NeMo in an environment of its own.

    python -m benchmarks.canary [step] [beam] [--type float32 bfloat16] [--optim muon] [--threads N]

step  forward, backward and fused AdamW, from the waveform, with SpecAugment and dropout. With
      `--optim muon`, asrkit has its default optimiser, which NeMo's side lacks
beam  beam search of width 4, from the waveform. The end token is ruled out, so that both sides
      write 28 tokens an utterance

Both sides have random weights of the same sizes, and the same torch, threads, batches and type.
bfloat16 is autocast, under which asrkit's search stays in float32. A batch is 8 utterances of about
8 s that differ by up to a fifth, as in a bucket. After a round to warm up, each round has a batch
of a new shape, on which the sides take turns. NeMo has the better of its times with and without
SDPA. The figures are medians over the rounds.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from asrkit import nn
from asrkit.decoding.search import Method
from asrkit.heads import heads_of
from asrkit.heads.search import search
from asrkit.nn.cpu.products import has_bfloat16, prefers_onednn
from asrkit.nn.model import SpeechModel
from asrkit.training.objective import Objective
from asrkit.training.optim.optimizers import build_optimizer
from asrkit.types import Batch, Padded, Prompt
from benchmarks.measure import seconds, table
from benchmarks.peers import need_nemo
from benchmarks.step import OPTIM, RATE, TOKENS_A_SECOND

CPU = torch.device("cpu")
MELS, VOCABULARY, PADDING, END = 128, 5248, 2, 3
ENCODER = {"layers": 17, "dim": 512, "heads": 8, "subsampling_channels": 256}
DECODER: dict[str, Any] = {
    "vocabulary_size": VOCABULARY,
    "dim": 1024,
    "layers": 4,
    "heads": 8,
    "dropout": 0.1,
    "attention_dropout": 0.1,
    "end_token": END,
    "padding_token": PADDING,
}
PROMPT = Prompt((7, 4, 16, 64, 64, 5, 9, 11, 13), "en", "en")
UTTERANCES, SECONDS, WIDTH, OUTPUT_TOKENS = 8, 8, 4, 28

Job = Callable[[Batch, torch.dtype], None]


def canary() -> SpeechModel:
    length = len(PROMPT.tokens) + OUTPUT_TOKENS
    decoder = nn.AttentionDecoder(
        input_dim=ENCODER["dim"], spare_rows=0, max_length=length, **DECODER
    )
    return SpeechModel(
        features=nn.LogMel(mels=MELS),
        augment=nn.SpecAugment(),
        encoder=nn.ConformerEncoder(input_dim=MELS, **ENCODER),
        heads={"attention": decoder},
    )


def new_batch(seed: int) -> Batch:
    torch.manual_seed(seed)
    durations = SECONDS * (0.9 + 0.2 * torch.rand(UTTERANCES))
    counts = durations * TOKENS_A_SECOND * (0.75 + 0.5 * torch.rand(UTTERANCES))
    audio = Padded.stack([0.1 * torch.randn(int(x * RATE)) for x in durations])
    tokens = Padded.stack([torch.randint(END + 1, VOCABULARY, (int(n),)) for n in counts])
    names, prompts = [""] * UTTERANCES, [PROMPT] * UTTERANCES
    targets = UTTERANCES * (len(PROMPT.tokens) - 1)
    return Batch(audio, tokens, names, names, [], prompts=prompts, prompt_targets=targets)


def autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast("cpu", dtype, enabled=dtype != torch.float32)


def steps(ours: SpeechModel, theirs: Any, optimizer: str) -> tuple[Job, Job]:
    objective, head = Objective({}, ours.train()), heads_of(ours)["attention"]

    def step(
        loss: Callable[[Batch], Any], optimizer: Any, batch: Batch, dtype: torch.dtype
    ) -> None:
        with autocast(dtype):
            value = loss(batch)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    def own_loss(batch: Batch) -> torch.Tensor:
        return objective(batch, 1).total / batch.count

    def nemos_loss(batch: Batch) -> torch.Tensor:
        return theirs.cross_entropy(batch.audio, head.sequences(batch.tokens, batch.prompts))

    own = build_optimizer(OPTIM | {"name": optimizer}, ours, fused=True)
    nemos = torch.optim.AdamW(theirs.train().parameters(), OPTIM["lr"], fused=True)
    return partial(step, own_loss, own), partial(step, nemos_loss, nemos)


def searches(ours: SpeechModel, theirs: Any) -> tuple[Job, Job]:
    for bias in (ours.eval().attention.output_bias, theirs.eval().output.mlp.layer0.bias):
        bias.data[[END, PADDING]] = -1e4

    def own(batch: Batch, dtype: torch.dtype) -> None:
        [found] = search(
            ours, batch.audio, ours.heads, dtype, Method(WIDTH), batch.prompts
        ).values()
        assert {len(hypothesis.tokens) for hypothesis in found} == {OUTPUT_TOKENS}

    def nemos(batch: Batch, dtype: torch.dtype) -> None:
        prompts = torch.tensor([prompt.tokens for prompt in batch.prompts])
        with autocast(dtype):
            found = theirs.search(batch.audio, prompts, WIDTH, OUTPUT_TOKENS)
        assert found.shape == (len(batch), OUTPUT_TOKENS)

    return own, nemos


def compare(own: Job, nemos: Job, theirs: Any, dtype: torch.dtype, rounds: int) -> list[str]:
    def nemos_with(batch: Batch, *, sdpa: bool) -> None:
        theirs.use_sdpa(enabled=sdpa)
        nemos(batch, dtype)

    def times(batch: Batch) -> tuple[float, float]:
        variants = [partial(nemos_with, batch, sdpa=x) for x in (False, True)]
        ours, *others = seconds(CPU, 1, partial(own, batch, dtype), *variants)
        return ours, min(others)

    for job in (own, nemos):
        job(new_batch(0), dtype)
    pairs = [times(new_batch(seed + 1)) for seed in range(rounds)]
    ratios = [other / ours for ours, other in pairs]
    medians = [f"{1e3 * statistics.median(side):.0f}" for side in zip(*pairs, strict=True)]
    return [
        *medians,
        f"{statistics.median(ratios):.2f}x",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    types = ["float32", "bfloat16"]
    parser.add_argument("parts", nargs="*", default=["step", "beam"])
    parser.add_argument("--optim", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--type", nargs="+", choices=types, help="default: those that are native")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"step", "beam"}:
        parser.error(f"there is no part {unknown.pop()}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    need_nemo("benchmarks.canary")
    from benchmarks.nemo_canary import Canary

    torch.set_num_threads(options.threads)
    ours, theirs = canary(), Canary(MELS, ENCODER, DECODER)
    [size] = {sum(x.numel() for x in side.parameters()) for side in (ours, theirs)}
    product = "oneDNN" if prefers_onednn() else "torch's own"
    print(f"torch {torch.__version__}, threads: {options.threads}, float32 product: {product}")
    print(f"{size / 1e6:.1f} million parameters\n")
    types = options.type or (types if has_bfloat16() else types[:1])
    rows = [["", "type", "ms", "NeMo ms", "faster", "range"]]
    for part in options.parts:
        jobs = steps(ours, theirs, options.optim) if part == "step" else searches(ours, theirs)
        for name in types:
            rows.append([part, name, *compare(*jobs, theirs, getattr(torch, name), options.rounds)])
            print(*rows[-1], file=sys.stderr, flush=True)
    print(table(rows))


if __name__ == "__main__":
    main()
