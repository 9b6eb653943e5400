"""NeMo's side of `benchmarks.exports`, in NeMo's environment: a job's file in, texts.json out."""

import json
import sys
from pathlib import Path

from benchmarks.peers import need_nemo


def main() -> None:
    need_nemo("benchmarks.nemo_transcribe")
    from nemo.collections.asr.models import ASRModel

    path, texts = Path(sys.argv[1]), []
    job = json.loads(path.read_text())
    for file, heads in job["models"]:
        model = ASRModel.restore_from(file, map_location="cpu")
        for head in heads:
            if head != heads[0]:
                model.change_decoding_strategy(decoder_type=head)
            texts.append([result.text for result in model.transcribe(job["audio"], verbose=False)])
    path.with_name("texts.json").write_text(json.dumps(texts))


if __name__ == "__main__":
    main()
