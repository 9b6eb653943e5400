"""Check the installation: versions, the device, audio formats, and a self-test of the loss.

It exits with 1 if it finds a fault, and says what to do about each.

example:
  asrkit doctor
"""

import logging

from asrkit.cli.console import Parser
from asrkit.doctor import findings


def main(arguments: list[str]) -> int:
    Parser("doctor", __doc__).parse_args(arguments)
    logging.getLogger("asrkit.losses").setLevel(logging.ERROR)  # its warning is reported below
    faults = 0
    for finding in findings():
        print(f"{finding.subject:<19}{finding.state}", flush=True)
        if finding.remedy:
            print(f"{'  to fix it':<19}{finding.remedy}")
            faults += 1
    print(f"\nFaults found: {faults}." if faults else "\nNo fault found.")
    return int(faults > 0)
