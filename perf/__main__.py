"""Time each case beside its floor and its peers, print tables and write JSON."""

import argparse
import json
import re
import sys
from pathlib import Path

import torch

import cute_kernels as ck
from cute_kernels.launch.cache import dsl_version
from perf import attention, gather_tree, mla, rmsnorm, routing, wkv
from perf.case import measure
from perf.report import tables

FORMAT_VERSION = 1
CASES = [
    case for suite in (attention, mla, rmsnorm, routing, gather_tree, wkv) for case in suite.CASES
]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    parser.add_argument("-k", "--filter", default="", help="a regex for 'suite: case name'")
    parser.add_argument("--list", action="store_true", help="name the cases and exit")
    parser.add_argument("--json", type=Path, default=Path("perf-results.json"))
    arguments = parser.parse_args(argv)
    try:
        cases = [c for c in CASES if re.search(arguments.filter, f"{c.suite}: {c.name}")]
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")
    if not cases:
        parser.error(f"no case matches {arguments.filter!r}; --list names them")
    if arguments.list:
        print("\n".join(f"{case.suite}: {case.name}" for case in cases))
        return 0
    if not torch.cuda.is_available():
        print("perf needs a CUDA GPU, and this machine has none.", file=sys.stderr)
        return 2

    results = []
    run = {
        "version": FORMAT_VERSION,
        "gpu": torch.cuda.get_device_name(),
        "software": {
            "cute-kernels": ck.__version__,
            "dsl": dsl_version(),
            "torch": torch.__version__,
        },
    }
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.suite}: {case.name}", file=sys.stderr, flush=True)
        results.append(measure(case))
        arguments.json.write_text(json.dumps(run | {"results": results}, indent=1) + "\n")
    for suite, text in tables(results).items():
        print(f"\n{suite}, µs on {run['gpu']}\n\n{text}")
    for reason in dict.fromkeys(reason for result in results for reason in result["absent"]):
        print(f"\nA peer was left out: {reason}. The `perf` extra installs the peers.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
