"""RWKV-7 WKV's cases: 64 heads and fp16 inputs."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.reference.wkv import recur
from perf.case import FLOOR, OURS, Case, Contender, Entry, Times, relative_error
from perf.floor import floor
from perf.timing import input_sets

HEADS = 64
CHECKED_TOKENS = 64
RECURRENT, CHUNKED = "fla recurrent", "fla chunked"


def model_like_inputs(
    leading: tuple[int, ...], heads: int, dtype: torch.dtype, device: str
) -> list[torch.Tensor]:
    """r, w, k, v, a and b as the model makes them. An arbitrary a and b blow the state up."""
    r, w, k, v, kappa = torch.randn(5, *leading, heads, 64, device=device)
    kappa = torch.nn.functional.normalize(kappa, dim=-1)
    inputs = (r, 3 * w, k / 4, v, -kappa, kappa * torch.rand_like(kappa))
    return [x.flatten(-2).to(dtype) for x in inputs]


def as_fla(state: torch.Tensor, *inputs: torch.Tensor) -> dict[str, Any]:
    """flash-linear-attention takes the log of the decay, and the state transposed."""
    arguments = dict(zip("rwkvab", (x.unflatten(2, (-1, 64)) for x in inputs), strict=True))
    log_decay = (-math.exp(-0.5) * arguments["w"].float().sigmoid()).to(inputs[0].dtype)
    fixed = {"initial_state": state.mT.contiguous(), "output_final_state": True, "scale": 1.0}
    return arguments | {"w": log_decay} | fixed


def _contender(name: str, batch: int, tokens: int) -> Contender:
    count = input_sets(batch * HEADS * 64 * (64 * 4 + tokens * 12))
    states = torch.randn(count, batch, HEADS, 64, 64, device="cuda")
    inputs = model_like_inputs((count, batch, tokens), HEADS, torch.float16, "cuda")
    sets = list(zip(states, *inputs, strict=True))
    exact = recur(states[0], *(x[0, :, :CHECKED_TOKENS] for x in inputs))[0]
    calls: list[Callable[[], Any]]
    if name == OURS:
        calls = [functools.partial(ck.rwkv7_wkv, *arguments) for arguments in sets]
        return Contender(calls, lambda y: relative_error(y[:, :CHECKED_TOKENS], exact), 1e-3)

    from fla.ops.rwkv7 import chunk_rwkv7, fused_recurrent_rwkv7

    function = chunk_rwkv7 if name == CHUNKED else fused_recurrent_rwkv7
    calls = [functools.partial(function, **as_fla(*arguments)) for arguments in sets]
    return Contender(calls, lambda y: relative_error(y[0][:, :CHECKED_TOKENS], exact), 0.02)


def _case(batch: int, tokens: int, ratio: float | None = None) -> Case:
    def contenders() -> Iterator[Entry]:
        yield floor(batch * HEADS * 64 * (64 * 4 + tokens * 7), copies=True)
        # The chunked kernel first autotunes for minutes, so it runs only on request.
        chunked = [CHUNKED] if tokens > 1 and os.environ.get("PERF_FLA_CHUNKED") else []
        for name in (OURS, RECURRENT, *chunked):
            yield name, functools.partial(_contender, name, batch, tokens)

    def target(times: Times) -> float | None:
        if ratio is None:
            return 1.04 * times[FLOOR] + 0.3
        return min(times[RECURRENT], times[CHUNKED]) / ratio if CHUNKED in times else None

    return Case("wkv", f"{batch} × {tokens:,}", contenders, target)


CASES = [
    *(_case(batch, 1) for batch in (1, 32, 256)),
    _case(8, 16, 2.0),
    _case(1, 4096, 2.5),
    _case(8, 4096, 3.5),
]
