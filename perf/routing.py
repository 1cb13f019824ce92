"""The expert router's cases, in DeepSeek-V3's shape."""

import functools
from collections.abc import Iterator

import torch

import cute_kernels as ck
from cute_kernels.launch.explain import make_call
from cute_kernels.reference.routing import route
from perf.case import OURS, Case, Contender, Entry, faster_than
from perf.floor import floor
from perf.timing import input_sets

PEER = "TensorRT-LLM"
EXPERTS, TOPK = 256, 8
OPTIONS = (8, 4, TOPK, 2.5)


def _ours(logits: torch.Tensor, bias: torch.Tensor, *out: torch.Tensor) -> None:
    ck.noaux_tc(logits, bias, *OPTIONS, out=(out[0], out[1]))


def _peer(logits: torch.Tensor, bias: torch.Tensor, *out: torch.Tensor) -> None:
    from flashinfer.fused_moe import fused_topk_deepseek

    fused_topk_deepseek(logits, bias, *OPTIONS, *out)


def _contender(name: str, tokens: int) -> Contender:
    sets = input_sets(4 * tokens * EXPERTS)
    logits = torch.randn(sets, tokens, EXPERTS, device="cuda")
    biases = torch.randn(sets, EXPERTS, device="cuda") / 10
    weights = torch.empty(sets, tokens, TOPK, device="cuda")
    ids = torch.empty_like(weights, dtype=torch.int32)

    def error(_: object) -> float:
        """Over the whole batch, since rounding may flip a near tie in one token."""
        expected = route(make_call(ck.noaux_tc, logits[0], biases[0], *OPTIONS)[1])
        actual, exact = (
            torch.zeros_like(logits[0]).scatter(1, chosen.long(), values)
            for values, chosen in ((weights[0], ids[0]), expected)
        )
        return float((actual - exact).norm() / exact.norm())

    function = _ours if name == OURS else _peer
    calls = [
        functools.partial(function, *x) for x in zip(logits, biases, weights, ids, strict=True)
    ]
    return Contender(calls, error, 0.01 if name == OURS else 0.05)


def _case(tokens: int, ratio: float) -> Case:
    def contenders() -> Iterator[Entry]:
        yield floor(4 * tokens * EXPERTS)
        for name in (OURS, PEER):
            yield name, functools.partial(_contender, name, tokens)

    return Case("routing", f"T = {tokens:,}", contenders, faster_than(PEER, ratio))


CASES = [_case(1, 1.25), _case(64, 1.25), _case(1024, 1.5), _case(16384, 2.5)]
