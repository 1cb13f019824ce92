"""The committed results for each GPU model, and the comparison of a run with them."""

import json
import re
from pathlib import Path
from typing import Any

from perf.case import FLOOR, OURS

FORMAT_VERSION = 1
FOLDER = Path(__file__).parent / "baselines"
# Ratios to the floor move this much between cards of one model, with no change in the code.
BASE_NOISE = 0.05
# A launch is timed in steps of about this many microseconds, which matters to the smallest cases.
LAUNCH_NOISE = 0.2

Run = dict[str, Any]


class UnusableBaseline(Exception):
    pass


def path_for(gpu: str) -> Path:
    return FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def write(path: Path, run: Run) -> None:
    """One result to a line, for readable diffs."""
    header = json.dumps({key: value for key, value in run.items() if key != "results"})
    lines = ",\n".join(
        json.dumps(_rounded(result), ensure_ascii=False) for result in run["results"]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{header[:-1]}, "results": [\n{lines}\n]}}\n', encoding="utf-8")


def read(gpu: str) -> Run:
    path = path_for(gpu)
    if not path.exists():
        raise UnusableBaseline(
            f"There is no baseline for {gpu}. `python -m perf --update` makes one."
        )
    try:
        run = json.loads(path.read_bytes())
    except ValueError as error:
        raise UnusableBaseline(f"{path} is not valid JSON: {error}") from None
    if run.get("version") != FORMAT_VERSION:
        raise UnusableBaseline(f"{path} has version {run.get('version')}, not {FORMAT_VERSION}.")
    return run


def _by_case(run: Run) -> dict[tuple[str, str], dict[str, Any]]:
    return {(result["suite"], result["name"]): result for result in run["results"]}


def update(run: Run, order: list[tuple[str, str]]) -> None:
    """Cases that this run left out keep their results."""
    path = path_for(run["gpu"])
    merged = (_by_case(read(run["gpu"])) if path.exists() else {}) | _by_case(run)
    write(path, run | {"results": [merged[case] for case in order if case in merged]})


def _slowdown(before: dict[str, Any], now: dict[str, Any]) -> tuple[float, float]:
    """By how much ours / floor grew, and how much of that noise can explain."""
    old, new = (result["us"][OURS] / result["us"][FLOOR] for result in (before, now))
    spread = max(result["spread"][name] for result in (before, now) for name in (OURS, FLOOR))
    return new / old - 1, BASE_NOISE + spread + LAUNCH_NOISE / before["us"][FLOOR]


def report(before: Run, now: Run) -> int:
    """Name each case that slowed beyond its noise. Returns the exit status."""
    known, slower = _by_case(before), 0
    for case, result in _by_case(now).items():
        if case not in known:
            print(f"not in the baseline: {': '.join(case)}")
            continue
        growth, noise = _slowdown(known[case], result)
        if growth > noise:
            slower += 1
            print(f"SLOWER by {growth:.1%} (noise {noise:.1%}): {': '.join(case)}")
    print(f"{slower} of {len(now['results'])} cases are slower than the baseline.")
    return 1 if slower else 0
