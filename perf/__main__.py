"""Time each case beside its floor and its peers, print tables and write JSON."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.launch.cache import dsl_version
from perf import attention, baseline, gather_tree, mla, publish, rmsnorm, routing, stack, sweep, wkv
from perf.case import FLOOR, OURS, Case, measure
from perf.report import tables

SUITES = (attention, mla, rmsnorm, routing, gather_tree, wkv, stack, sweep)
CASES = [case for suite in SUITES for case in suite.CASES]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    parser.add_argument("-k", "--filter", default="", help="a regex for 'suite: case name'")
    parser.add_argument("--json", type=Path, default=Path("perf-results.json"), help="the output")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--list", action="store_true", help="name the cases")
    action("--check", action="store_true", help="fail if a case is slower than in the baseline")
    action("--update", action="store_true", help="rewrite this GPU's baseline, and then --draw")
    action("--draw", action="store_true", help="redraw the docs' tables and charts; needs no GPU")
    return parser


def _run(cases: list[Case], gpu: str, path: Path, with_peers: bool) -> dict[str, Any]:
    software = {"cute-kernels": ck.__version__, "dsl": dsl_version(), "torch": torch.__version__}
    results: list[dict[str, Any]] = []
    run = {"version": baseline.FORMAT_VERSION, "gpu": gpu, "software": software, "results": results}
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.suite}: {case.name}", file=sys.stderr, flush=True)
        results.append(measure(case, only=None if with_peers else (OURS, FLOOR)))
        baseline.write(path, run)
    for suite, text in tables(results).items():
        print(f"\n{suite}, µs on {gpu}\n\n{text}")
    for reason in dict.fromkeys(reason for result in results for reason in result["absent"]):
        print(f"\nA peer was left out: {reason}. The `perf` extra installs the peers.")
    return run


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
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
    if arguments.draw:
        publish.draw()
        return 0
    if not torch.cuda.is_available():
        print("perf needs a CUDA GPU, and this machine has none.", file=sys.stderr)
        return 2

    gpu = torch.cuda.get_device_name()
    if arguments.check:
        try:
            before = baseline.read(gpu)
        except baseline.UnusableBaseline as error:
            print(error, file=sys.stderr)
            return 2
        with_floor = [case for case in cases if case.suite not in stack.SUITES_WITHOUT_FLOOR]
        return baseline.report(before, _run(with_floor, gpu, arguments.json, with_peers=False))
    run = _run(cases, gpu, arguments.json, with_peers=True)
    if arguments.update:
        baseline.update(run, order=[(case.suite, case.name) for case in CASES])
        publish.draw()
    return 0


if __name__ == "__main__":
    sys.exit(main())
