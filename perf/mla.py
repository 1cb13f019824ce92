"""MLA's cases."""

import functools
from collections.abc import Callable, Iterator

import torch

import cute_kernels as ck
from cute_kernels.launch.attention.mla import as_reference
from cute_kernels.launch.explain import make_call
from cute_kernels.reference import attention as reference
from perf.attention import (
    BF16,
    FP8,
    RAGGED,
    Inputs,
    page_lists,
    random_tensor,
    shuffled_table,
)
from perf.case import (
    OURS,
    Case,
    Contender,
    Entry,
    Times,
    faster_than,
    near_floor_and_peers,
    relative_error,
)
from perf.floor import floor
from perf.timing import input_sets

PEER, OURS_BF16 = "FlashInfer", "ours, bf16"
PAGE_SIZE, WIDTH, SCALE = 64, 576, 192**-0.5


def make_inputs(lengths: tuple[int, ...], heads: int, dtype: torch.dtype) -> list[Inputs]:
    table, pages = shuffled_table(lengths, PAGE_SIZE)
    return [
        {
            "q": random_tensor(len(lengths), heads, WIDTH, dtype=dtype),
            "kv_cache": random_tensor(pages, PAGE_SIZE, WIDTH, dtype=dtype),
            "page_table": table.clone(),
            "seq_lens": torch.tensor(lengths, dtype=torch.int32, device="cuda"),
            "softmax_scale": SCALE,
        }
        for _ in range(input_sets(sum(lengths) * WIDTH * dtype.itemsize))
    ]


def _checked(calls: list[Callable[[], torch.Tensor]], sets: list[Inputs]) -> Contender:
    exact = reference.decode(as_reference(make_call(ck.mla_decode, **sets[0])[1]))[0]
    limit = 0.03 if sets[0]["q"].dtype == FP8 else 0.006
    return Contender(calls, lambda out: relative_error(out, exact), limit)


def _ours(sets: list[Inputs]) -> Contender:
    return _checked([functools.partial(ck.mla_decode, **inputs) for inputs in sets], sets)


def _flashinfer(sets: list[Inputs]) -> Contender:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    batch, heads, _ = sets[0]["q"].shape
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    queries = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    lists = (queries, *page_lists(sets[0], PAGE_SIZE), sets[0]["seq_lens"])
    wrapper.plan(*lists, heads, 512, 64, PAGE_SIZE, False, SCALE, BF16, BF16)
    parts = [(*s["q"].split(512, -1), *s["kv_cache"].split(512, -1)) for s in sets]
    return _checked([functools.partial(wrapper.run, *each) for each in parts], sets)


def _case(
    name: str,
    lengths: tuple[int, ...],
    heads: int,
    target: Callable[[Times], float | None],
    dtype: torch.dtype = BF16,
) -> Case:
    def contenders() -> Iterator[Entry]:
        yield floor(sum(lengths) * WIDTH * dtype.itemsize)
        sets = make_inputs(lengths, heads, dtype)
        yield OURS, lambda: _ours(sets)
        if dtype == BF16:
            yield PEER, lambda: _flashinfer(sets)
        else:
            yield OURS_BF16, lambda: _ours(make_inputs(lengths, heads, BF16))

    return Case("mla", name, contenders, target)


def _near_floor(times: Times) -> float:
    return near_floor_and_peers(times, ())


CASES = [
    _case("16 heads, 64 × 4,096", (4096,) * 64, 16, _near_floor),
    _case("16 heads, ragged", RAGGED, 16, _near_floor),
    _case("128 heads, 64 × 4,096", (4096,) * 64, 128, faster_than(PEER, 1.1)),
    _case("128 heads, 1 × 32,768", (32768,), 128, faster_than(PEER, 1.3)),
    _case("128 heads, ragged", RAGGED, 128, lambda times: None),
    _case("16 heads, 1 × 32,768", (32768,), 16, lambda times: None),
    _case("FP8, 16 heads, 64 × 4,096", (4096,) * 64, 16, faster_than(OURS_BF16, 1.5), FP8),
    _case("FP8, 128 heads, 64 × 4,096", (4096,) * 64, 128, faster_than(OURS_BF16, 1.5), FP8),
]
