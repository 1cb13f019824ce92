"""A benchmark case, and how one is measured."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from perf.timing import time_calls

OURS, FLOOR = "ours", "floor"
Times = Mapping[str, float]


@dataclasses.dataclass
class Contender:
    """`calls` has one call for each set of inputs. `error` judges what the first one returns."""

    calls: Sequence[Callable[[], Any]]
    error: Callable[[Any], float] | None = None
    max_error: float = 0.0
    timer: Callable[[Sequence[Callable[[], Any]]], list[float]] = time_calls


Entry = tuple[str, Callable[[], Contender]]


@dataclasses.dataclass
class Case:
    suite: str
    name: str
    # Names, and functions that build them in turn. One that cannot be imported is left out.
    contenders: Callable[[], Iterator[Entry]]
    target: Callable[[Times], float | None]  # the most microseconds that ours may take


def relative_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """The worst ‖actual - exact‖ / ‖exact‖ along the first axis."""
    exact = exact.double().reshape(len(exact), -1)
    difference = actual.double().reshape(exact.shape) - exact
    return (difference.norm(dim=1) / exact.norm(dim=1).clamp(min=1e-300)).max().item()


def near_floor_and_peers(times: Times, peers: Sequence[str]) -> float:
    return min([1.06 * times[FLOOR] + 3, *(1.02 * times[p] for p in peers if p in times)])


def faster_than(peer: str, ratio: float) -> Callable[[Times], float | None]:
    return lambda times: times[peer] / ratio if peer in times else None


def measure(case: Case, only: Sequence[str] | None = None) -> dict[str, Any]:
    result: dict[str, Any] = {"suite": case.suite, "name": case.name}
    times, spreads, errors, absent = {}, {}, {}, []
    torch.manual_seed(0)
    for name, build in case.contenders():
        if only is not None and name not in only:
            continue
        try:
            contender = build()
            if contender.error is not None:
                errors[name] = contender.error(contender.calls[0]())
        except ImportError as error:
            absent.append(str(error))
            continue
        if not errors.get(name, 0.0) <= contender.max_error:
            raise RuntimeError(f"{case.name}: {name} has an error of {errors[name]:.3g}")
        samples = sorted(contender.timer(contender.calls))
        times[name] = statistics.median(samples)
        spreads[name] = (samples[-3] - samples[2]) / times[name]
    target = case.target(times) if only is None else None
    return result | {
        "us": times,
        "spread": spreads,
        "error": errors,
        "target": target,
        "absent": absent,
    }
