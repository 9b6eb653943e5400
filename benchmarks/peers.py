"""A peer lives in an environment of its own, so that it never constrains asrkit's."""

import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).parents[1]


def rerun_beside(peer: str, requirements: list[str], module: str) -> NoReturn:
    """Install the peer and asrkit together, and run `module` there with the same arguments."""
    folder = ROOT / f".venv-{peer}"
    python, stamp = folder / "bin/python", folder / "installed"
    if Path(sys.prefix).resolve() == folder.resolve():
        sys.exit(
            f"error: {peer} does not import in {folder}. Delete that folder and run this again."
        )
    if not stamp.exists() or stamp.read_text() != repr(requirements):
        print(f"Installing {peer} into {folder}. It takes several GB.", file=sys.stderr)
        venv.create(folder, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", *requirements, "--editable", ROOT]
        subprocess.run(install, check=True)
        stamp.write_text(repr(requirements))
    os.execv(python, [python, "-m", module, *sys.argv[1:]])
