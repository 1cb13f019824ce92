"""RMSNorm's cases."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.reference.rmsnorm import normalise
from perf.case import OURS, Case, Contender, Entry, Times, relative_error
from perf.floor import floor
from perf.timing import input_sets

FLASHINFER, QUACK = "FlashInfer", "quack"
SHAPES = [(1, 4096), (64, 7168), (1024, 4096), (16384, 8192), (131072, 128)]


def plain_norm(name: str) -> Callable[..., torch.Tensor]:
    if name == FLASHINFER:
        return importlib.import_module("flashinfer.norm").rmsnorm
    if name == QUACK:
        forward = importlib.import_module("quack.rmsnorm").rmsnorm_fwd
        return lambda x, weight: forward(x, weight)[0]
    return ck.rms_norm


def _into_out(name: str) -> Callable[..., Any]:
    """Each set of inputs has its own output. A reused one would never leave the L2."""
    if name == QUACK:
        forward = importlib.import_module("quack.rmsnorm")._rmsnorm_fwd
        return lambda x, out, weight: forward(x, weight, out, None, None, None, None, None, 1e-6)
    norm = plain_norm(name)
    return lambda x, out, weight: norm(x, weight, out=out)


def _fused(name: str) -> Callable[..., Any]:
    if name == FLASHINFER:
        return importlib.import_module("flashinfer.norm").fused_add_rmsnorm
    return ck.fused_add_rms_norm


def _contender(name: str, rows: int, width: int, fused: bool) -> Contender:
    function = _fused(name) if fused else _into_out(name)
    sets = input_sets(4 * rows * width)
    x, other = torch.randn(2, sets, rows, width, dtype=torch.bfloat16, device="cuda")
    weights = torch.randn(sets, width, dtype=torch.bfloat16, device="cuda")
    exact = normalise(x[0, :4096] + other[0, :4096] if fused else x[0, :4096], weights[0], 1e-6)
    result = (x if fused else other)[0, :4096]
    calls = [functools.partial(function, *inputs) for inputs in zip(x, other, weights, strict=True)]
    return Contender(calls, lambda _: relative_error(result, exact), 0.01)


def _case(rows: int, width: int, fused: bool) -> Case:
    peers = [FLASHINFER] if fused else [FLASHINFER, QUACK]

    def contenders() -> Iterator[Entry]:
        yield floor(2 * rows * width * (2 if fused else 1), copies=True)
        for name in (OURS, *peers):
            yield name, functools.partial(_contender, name, rows, width, fused)

    def target(times: Times) -> float | None:
        return min((1.02 * times[peer] for peer in peers if peer in times), default=None)

    return Case(
        "rmsnorm", f"{'fused add, ' if fused else ''}{rows:,} × {width:,}", contenders, target
    )


CASES = [_case(*shape, fused) for fused in (False, True) for shape in SHAPES]
