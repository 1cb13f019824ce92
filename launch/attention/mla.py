"""MLA's public function. Past its checks, it is XQA with one KV head that is both K and V."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.launch.arch import Arch
from cute_kernels.launch.attention.call import AttentionCall, Problem
from cute_kernels.launch.attention.checks import (
    MAX_DRAFTS,
    check_cache_memory,
    check_capacity,
    check_out,
    check_splitting,
    check_tables,
)
from cute_kernels.launch.attention.mla_tiling import KEY_WIDTH, VALUE_WIDTH, select_mla
from cute_kernels.launch.attention.xqa import Attention, attention_result
from cute_kernels.launch.checks import (
    FP8,
    HALF_DTYPES,
    check_integer,
    check_scale,
    check_tensor,
    dtype_name,
    refuse,
    row_alignment,
)
from cute_kernels.launch.marshal import Scale
from cute_kernels.launch.operator import Runner
from cute_kernels.launch.selection import Selection
from cute_kernels.reference import attention as reference

MAX_HEADS = 128


class MlaCall(NamedTuple):
    q: Tensor
    kv_cache: Tensor
    page_table: Tensor
    seq_lens: Tensor
    softmax_scale: float | Tensor
    q_scale: float | Tensor
    kv_scale: float | Tensor
    out: Tensor | None
    return_lse: bool
    workspace: Tensor | None
    split_size: int | None
    kernel: str | None
    enable_pdl: bool | None
    lse: Tensor | None = None


def as_attention(call: MlaCall) -> AttentionCall:
    cache = call.kv_cache.unsqueeze(2) if call.kv_cache.ndim == 3 else call.kv_cache
    return AttentionCall(
        call.q, cache, cache, call.page_table, call.seq_lens, call.softmax_scale, call.kv_scale,
        call.kv_scale, None, None, None, "HND" if cache.shape[1] == 1 else "NHD", call.out, None,
        1.0, call.return_lse, call.workspace, call.split_size, call.kernel, call.enable_pdl,
        lse=call.lse, q_scale=call.q_scale,
    )  # fmt: skip


def as_reference(call: MlaCall) -> AttentionCall:
    converted = as_attention(call)
    return converted._replace(v_cache=converted.v_cache[..., :VALUE_WIDTH])


def _out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


class Mla(Attention):
    call_type = MlaCall

    def make_call(self, **arguments: Any) -> Any:
        return MlaCall(**arguments)

    def check(self, call: Any) -> Problem:
        q, cache = call.q, call.kv_cache
        check_tensor("q", q, (*HALF_DTYPES, FP8), ("B", "H", KEY_WIDTH), ("B", "T", "H", KEY_WIDTH))
        shapes = [("pages", *middle, KEY_WIDTH) for middle in (["P"], [1, "P"], ["P", 1])]
        check_tensor("kv_cache", cache, (q.dtype, FP8), *shapes, device=q.device)
        page_size = cache.shape[1:-1].numel()
        check_cache_memory("kv_cache", cache, page_size)
        check_integer("q's number of heads", q.shape[-2], 1, MAX_HEADS)
        queries = q.shape[1] if q.ndim == 4 else 1
        check_integer("q's token count", queries, 0, MAX_DRAFTS)
        check_tables(call, q.shape[0])
        capacity = call.page_table.shape[1] * page_size
        check_capacity(q.shape[0], 1, capacity)
        for name in ("softmax_scale", "q_scale", "kv_scale"):
            check_scale(name, getattr(call, name), q.device)
        check_splitting(call)
        check_out(call, (_out_dtype(q),), (*q.shape[:-1], VALUE_WIDTH))
        if call.out is not None and row_alignment(call.out) < 16:
            refuse(
                "out", "a misaligned view", "an address and strides that are multiples of 16 bytes"
            )
        return Problem(
            mode="drafts" if q.ndim == 4 else "single",
            q_dtype=dtype_name(q.dtype),
            cache_dtype=dtype_name(cache.dtype),
            out_dtype=dtype_name(_out_dtype(q)),
            batch=q.shape[0],
            kv_heads=1,
            group=q.shape[-2],
            queries=queries,
            head_dim=KEY_WIDTH,
            page_size=page_size,
            capacity=capacity,
            split_size=None if call.split_size is None else int(call.split_size),
            kernel=call.kernel,
        )

    def new_out(self, call: Any) -> Tensor:
        return call.q.new_empty((*call.q.shape[:-1], VALUE_WIDTH), dtype=_out_dtype(call.q))

    def select(self, problem: Problem, arch: Arch) -> Selection:
        return select_mla(problem, arch)

    def bind(self, call: Any, problem: Problem, selection: Selection, arch: Arch) -> Runner:
        launch = super().bind(as_attention(call), problem, selection, arch)
        return lambda call: launch(as_attention(call))

    def run_reference(self, call: Any) -> None:
        reference.run(as_reference(call), "decode")


_mla_decode = Mla("mla_decode", "decode")


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    softmax_scale: Scale,
    q_scale: Scale = 1.0,
    kv_scale: Scale = 1.0,
    out: Tensor | None = None,
    return_lse: bool = False,
    workspace: Tensor | None = None,
    split_size: int | None = None,
    kernel: str | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    """DeepSeek's latent attention over a paged cache. Returns `out`, or `(out, lse)`.

    `q` is [B, H, 576], or [B, T, H, 576] and causal over T. `kv_cache` is [pages, P, 576]: a row is
    the key, and its first 512 elements the value. `out` is [..., H, 512].
    """
    call = MlaCall(
        q, kv_cache, page_table, seq_lens, softmax_scale, q_scale, kv_scale, out, return_lse,
        workspace, split_size, kernel, enable_pdl,
    )  # fmt: skip
    return attention_result(_mla_decode(call))
