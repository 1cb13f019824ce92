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
    lines = [["Case", *names, "target", "met", "our error"], ["---", *["--:"] * (len(names) + 3)]]
    for result in results:
        times = [*(result["us"].get(name) for name in names), result["target"]]
        met = {None: "", True: "yes", False: "**no**"}[meets_target(result)]
        error = result["error"].get(OURS)
        lines.append(
            [
                result["name"],
                *map(_microseconds, times),
                met,
                "" if error is None else f"{error:.2%}",
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results: list[dict[str, Any]]) -> dict[str, str]:
    suites = dict.fromkeys(result["suite"] for result in results)
    return {suite: table([r for r in results if r["suite"] == suite]) for suite in suites}
