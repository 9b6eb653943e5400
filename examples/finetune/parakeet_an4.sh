#!/bin/sh
# Adapt NVIDIA's Parakeet CTC to AN4 on a CPU, and check what it has forgotten of LibriSpeech.
# Run it from the top of a checkout: examples/finetune/parakeet_an4.sh DATA_FOLDER
# The folder holds an4/{train,dev}.jsonl and librispeech/test-clean.jsonl, as `asrkit prepare` makes.
set -eu
data=$(realpath "$1")
model=nvidia/parakeet-ctc-0.6b

# Two samples of LibriSpeech with no utterance in common: one to choose the model, one to judge it.
sample() {
    python -c '
import json, pathlib, sys
manifest, first, stride = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
for row in map(json.loads, manifest.read_text().splitlines()[first::stride]):
    print(json.dumps(row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])}))
' "$data/librispeech/test-clean.jsonl" "$@"
}
mkdir -p runs
sample 13 104 > runs/librispeech-val.jsonl
sample 0 26 > runs/librispeech-small.jsonl

asrkit finetune $model --config-dir examples/finetune --config-name parakeet_an4 \
    data.train="$data/an4/train.jsonl" \
    data.val="[$data/an4/dev.jsonl,runs/librispeech-val.jsonl]" run_dir=runs/parakeet-an4
asrkit evaluate $model "$data/an4/dev.jsonl" runs/librispeech-small.jsonl
asrkit evaluate runs/parakeet-an4 "$data/an4/dev.jsonl" runs/librispeech-small.jsonl
