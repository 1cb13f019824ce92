"""Results as Markdown tables."""

from typing import Any

from perf.case import FLOOR, OURS


def meets_target(result: dict[str, Any]) -> bool | None:
    return None if result["target"] is None else result["us"][OURS] <= result["target"]


def _microseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.{2 if value < 10 else 1}f}"


def table(results: list[dict[str, Any]]) -> str:
    """One suite's rows. Times are in microseconds."""
    timed = dict.fromkeys(name for result in results for name in result["us"])
    names = [name for name in dict.fromkeys([OURS, FLOOR, *timed]) if name in timed]
    columns = {
        "Case": [result["name"] for result in results],
        **{name: [_microseconds(result["us"].get(name)) for result in results] for name in names},
        "target": [_microseconds(result["target"]) for result in results],
        "met": [{None: "", True: "yes", False: "**no**"}[meets_target(r)] for r in results],
        "our error": [f"{r['error'][OURS]:.2%}" if OURS in r["error"] else "" for r in results],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    lines = [
        list(columns),
        ["---", *["--:"] * (len(columns) - 1)],
        *zip(*columns.values(), strict=True),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results: list[dict[str, Any]]) -> dict[str, str]:
    suites = dict.fromkeys(result["suite"] for result in results)
    return {suite: table([r for r in results if r["suite"] == suite]) for suite in suites}
