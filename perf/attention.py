"""XQA's cases."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.launch.explain import make_call
from cute_kernels.reference import attention as reference
from perf.case import OURS, Case, Contender, Entry, Times, near_floor_and_peers, relative_error
from perf.floor import floor
from perf.timing import input_sets

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
XQA, PLANNED, PLAIN = "XQA", "planned", "plain decode"
RAGGED = tuple(256 + 7919 * i % 8192 for i in range(64))
SKEWED = (65536,) + (1024,) * 31
MAX_ERROR = 0.006
PEER_MAX_ERROR = 0.1

Inputs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Shape:
    lengths: tuple[int, ...]
    dtype: torch.dtype = FP8
    q_heads: int = 64
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 64
    drafts: int = 1

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return sum(self.lengths) * self.token_bytes


def random_tensor(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, dtype=BF16, device="cuda").to(dtype)


def shuffled_table(lengths: tuple[int, ...], page_size: int) -> tuple[torch.Tensor, int]:
    """A page table, and the number of pages in it."""
    counts = -(-torch.tensor(lengths) // page_size)
    used = torch.arange(int(counts.max())) < counts[:, None]
    table = torch.zeros(used.shape, dtype=torch.int32)
    table[used] = torch.randperm(int(counts.sum()), dtype=torch.int32)
    return table.cuda(), int(counts.sum())


def make_inputs(shape: Shape, read_bytes: int | None = None) -> list[Inputs]:
    table, pages = shuffled_table(shape.lengths, shape.page_size)
    rows = (len(shape.lengths), *([shape.drafts] if shape.drafts > 1 else []))
    cache = (pages, shape.page_size, shape.kv_heads, shape.head_dim)
    lengths = torch.tensor(shape.lengths, dtype=torch.int32, device="cuda")
    return [
        {
            "q": random_tensor(*rows, shape.q_heads, shape.head_dim),
            "k_cache": random_tensor(*cache, dtype=shape.dtype),
            "v_cache": random_tensor(*cache, dtype=shape.dtype),
            "page_table": table.clone(),
            "seq_lens": lengths.clone(),
        }
        for _ in range(input_sets(read_bytes or shape.nbytes))
    ]


def _checked(calls: list[Any], exact: torch.Tensor, limit: float = PEER_MAX_ERROR) -> Contender:
    return Contender(calls, lambda out: relative_error(out, exact), limit)


def ours(op: Any, sets: list[Inputs], **options: Any) -> Contender:
    _, call = make_call(op, **sets[0], **options)
    if op is ck.xqa_append_decode:
        call = call._replace(k_cache=call.k_cache.clone(), v_cache=call.v_cache.clone())
        call = call._replace(q=reference.append(call))
    exact = (reference.beam_decode if op is ck.xqa_beam_decode else reference.decode)(call)[0]
    return _checked(
        [functools.partial(op, **inputs, **options) for inputs in sets], exact, MAX_ERROR
    )


def _exact(sets: list[Inputs]) -> torch.Tensor:
    return reference.decode(make_call(ck.xqa_decode, **sets[0])[1])[0]


def flashinfer_xqa(shape: Shape, sets: list[Inputs]) -> Contender:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    mask = None
    if shape.drafts > 1:
        causal = torch.ones(len(shape.lengths), shape.drafts, shape.drafts, device="cuda").tril()
        mask = ck.pack_draft_mask(causal.bool()).view(torch.uint16)
    calls = [
        functools.partial(
            xqa_batch_decode_with_kv_cache,
            inputs["q"].flatten(0, -3),
            (inputs["k_cache"], inputs["v_cache"]),
            workspace,
            inputs["page_table"],
            inputs["seq_lens"],
            max(shape.lengths),
            bmm1_scale=shape.head_dim**-0.5,
            q_len_per_req=shape.drafts,
            mask=mask,
        )
        for inputs in sets
    ]
    return _checked(calls, _exact(sets))


def page_lists(inputs: Inputs, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The page table as FlashInfer's planners take it: offsets, and all pages end to end."""
    table, counts = inputs["page_table"], -(-inputs["seq_lens"] // page_size)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    return offsets, table[torch.arange(table.shape[1], device="cuda") < counts[:, None]]


def _flashinfer_planned(shape: Shape, sets: list[Inputs]) -> Contender:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        *page_lists(sets[0], shape.page_size),
        (sets[0]["seq_lens"] - 1) % shape.page_size + 1,
        shape.q_heads,
        shape.kv_heads,
        shape.head_dim,
        shape.page_size,
        q_data_type=BF16,
        kv_data_type=shape.dtype,
    )
    calls = [functools.partial(wrapper.run, s["q"], (s["k_cache"], s["v_cache"])) for s in sets]
    return _checked(calls, _exact(sets))


def decode_case(name: str, shape: Shape, kernel: str | None = None) -> Case:
    def contenders() -> Iterator[Entry]:
        yield floor(shape.nbytes)
        sets = make_inputs(shape)
        yield OURS, lambda: ours(ck.xqa_decode, sets, kernel=kernel)
        yield XQA, lambda: flashinfer_xqa(shape, sets)
        if shape.head_dim == 128 and shape.drafts == 1 and kernel is None:
            yield PLANNED, lambda: _flashinfer_planned(shape, sets)

    def target(times: Times) -> float | None:
        if kernel is None:
            return near_floor_and_peers(times, (XQA, PLANNED))
        return 1.1 * times[XQA] if XQA in times else None

    return Case("attention", name, contenders, target)


def for_append(shape: Shape, sets: list[Inputs]) -> list[Inputs]:
    angles = torch.rand(max(shape.lengths), shape.head_dim // 2, device="cuda") * 6.28
    table = torch.cat([angles.cos(), angles.sin()], 1)
    qkv = (len(shape.lengths), shape.q_heads + 2 * shape.kv_heads, shape.head_dim)
    caches = [{name: value for name, value in inputs.items() if name != "q"} for inputs in sets]
    return [inputs | {"qkv": random_tensor(*qkv), "rope_cos_sin": table} for inputs in caches]


def _append_case(name: str, shape: Shape) -> Case:
    def contenders() -> Iterator[Entry]:
        yield floor(shape.nbytes)
        sets = make_inputs(shape)
        yield PLAIN, lambda: ours(ck.xqa_decode, sets)
        yield OURS, lambda: ours(ck.xqa_append_decode, for_append(shape, sets))

    return Case("features", name, contenders, lambda times: times[PLAIN] + 1)


def _window_case(name: str, shape: Shape, window: int) -> Case:
    visible = dataclasses.replace(shape, lengths=(window,) * len(shape.lengths))

    def contenders() -> Iterator[Entry]:
        yield floor(visible.nbytes)
        yield PLAIN, lambda: ours(ck.xqa_decode, make_inputs(visible))
        yield (
            OURS,
            lambda: ours(ck.xqa_decode, make_inputs(shape, visible.nbytes), window_size=window),
        )

    return Case("features", name, contenders, lambda times: near_floor_and_peers(times, ()))


def _beam_case(name: str, batch: int, beams: int, dtype: torch.dtype) -> Case:
    prompt, own = 4096, 128
    one_beam = Shape((prompt + own,) * batch, dtype)
    every_beam = Shape((prompt + beams * own,) * batch, dtype)

    def beam_inputs(inputs: Inputs) -> Inputs:
        pages, shared = inputs["page_table"], prompt // every_beam.page_size
        parts = (
            pages[:, None, :shared].expand(-1, beams, -1),
            pages[:, shared:].view(batch, beams, -1),
        )
        indirection = torch.randint(beams, (batch, beams, prompt + own), device="cuda").int()
        indirection[..., :prompt] = 0
        return inputs | {
            "q": random_tensor(batch, beams, every_beam.q_heads, every_beam.head_dim),
            "page_table": torch.cat(parts, 2),
            "seq_lens": torch.full_like(inputs["seq_lens"], prompt + own),
            "cache_indirection": indirection,
            "context_lens": torch.full_like(inputs["seq_lens"], prompt),
        }

    def contenders() -> Iterator[Entry]:
        yield floor(every_beam.nbytes)
        yield PLAIN, lambda: ours(ck.xqa_decode, make_inputs(one_beam))
        yield (
            OURS,
            lambda: ours(ck.xqa_beam_decode, list(map(beam_inputs, make_inputs(every_beam)))),
        )

    return Case("features", name, contenders, lambda times: 1.5 * times[PLAIN])


FP8_SHAPES = {
    "64 × 4,096": Shape((4096,) * 64),
    "256 × 1,024": Shape((1024,) * 256),
    "16 × 32,768": Shape((32768,) * 16),
    "1 × 131,072": Shape((131072,)),
    "1 × 4,096": Shape((4096,)),
    "8 × 2,048": Shape((2048,) * 8),
    "32 × 4,096, 32 query heads": Shape((4096,) * 32, q_heads=32),
    "64 × 4,096, 8 query heads, 1 KV head": Shape((4096,) * 64, q_heads=8, kv_heads=1),
    "ragged": Shape(RAGGED),
    "skewed": Shape(SKEWED),
    "64 × 4,096, pages of 16": Shape((4096,) * 64, page_size=16),
    "64 × 4,096, D = 64": Shape((4096,) * 64, head_dim=64),
    "32 × 4,096, 16 query heads, D = 256": Shape((4096,) * 32, q_heads=16, head_dim=256),
    "32 × 4,096, 4 causal drafts": Shape((4096,) * 32, drafts=4),
}
BF16_SHAPES = {
    "64 × 4,096": Shape((4096,) * 64, BF16),
    "1 × 32,768": Shape((32768,), BF16),
    "ragged": Shape(RAGGED, BF16),
    "32 × 4,096, 32 query heads, pages of 16": Shape((4096,) * 32, BF16, q_heads=32, page_size=16),
}

CASES = [
    *(decode_case(f"FP8 {name}", shape) for name, shape in FP8_SHAPES.items()),
    *(decode_case(f"bf16 {name}", shape) for name, shape in BF16_SHAPES.items()),
    *(decode_case(f"ampere, bf16 {name}", s, "ampere") for name, s in BF16_SHAPES.items()),
    *(_append_case(f"append, FP8 {n}", FP8_SHAPES[n]) for n in ("64 × 4,096", "8 × 2,048")),
    _window_case("window 4,096, FP8 32 × 16,400", Shape((16400,) * 32), 4096),
    _beam_case("4 beams, FP8 16 × (4,096 + 128)", 16, 4, FP8),
    _beam_case("4 beams, bf16 16 × (4,096 + 128)", 16, 4, BF16),
]
