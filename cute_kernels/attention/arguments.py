"""A call's tensors, brought to the one shape that the device code reads in every mode."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from cute_kernels.attention.config import (
    WORKSPACE_PER_COUNTER_BYTE,
    AttentionConfig,
)
from cute_kernels.attention.signature import Operands, Settings
from cute_kernels.dtypes import dtype_bytes
from cute_kernels.primitives.numeric import DTYPES, select
from cute_kernels.primitives.tensors import Scale, aligned, fake_scale, fake_tensor


class Arguments(NamedTuple):
    q: cute.Tensor  # (request, query, head, channel), as is `out`
    k_cache: cute.Tensor  # (token, channel, head, page), as is `v_cache`
    v_cache: cute.Tensor
    page_table: cute.Tensor  # (request, page), or (request, beam, K or V, page)
    seq_lens: cute.Tensor
    out: cute.Tensor
    lse: cute.Tensor  # (request, query, head)
    counters: cute.Pointer
    partials: cute.Pointer
    sinks: cute.Tensor
    softmax_scale: Scale
    k_scale: Scale
    v_scale: Scale
    out_scale: Scale
    q_scale: Any
    draft_mask: Any  # (request, query, word)
    cu_seqlens_q: Any
    rope: Any
    positions: Any
    indirection: Any
    context_lens: Any
    capacity: Int32
    settings: Settings


def fake_arguments(config: AttentionConfig) -> tuple[Operands, Settings]:
    mode = config.mode
    q_rank = 4 if mode in ("drafts", "beams") else 3
    cache = DTYPES[config.cache_dtype]
    operands = (
        fake_tensor(DTYPES[config.q_dtype], q_rank, dense_rows=True, align=8),
        fake_tensor(cache, 4, dense_rows=True, align=16),
        fake_tensor(cache, 4, dense_rows=True, align=16),
        fake_tensor(Int32, 4 if mode == "beams" else 2),
        fake_tensor(Int32, 1),
        fake_tensor(DTYPES[config.out_dtype], q_rank, dense_rows=True),
        fake_tensor(Float32, q_rank - 1),
        cute.runtime.make_fake_compact_tensor(Uint8, (cute.sym_int64(),), assumed_align=16),
        fake_tensor(Float32, 1),
        *(part for _ in range(4) for part in fake_scale()),
        *(fake_scale() if config.latent else (None, None)),
        fake_tensor(Int32, q_rank - 1) if mode in ("drafts", "ragged") else None,
        fake_tensor(Int32, 1) if mode == "ragged" else None,
        fake_tensor(DTYPES[config.rope_dtype], 3) if mode == "append" else None,
        fake_tensor(Int32, 2) if mode == "append" else None,
        fake_tensor(Int32, 3) if mode == "beams" else None,
        fake_tensor(Int32, 1) if mode == "beams" else None,
        Int32(0),
    )
    settings = Settings(*(Int32(0) for _ in Settings._fields))._replace(softcap=Float32(0))
    return Operands._make(operands), settings


def _by_request_and_query(config: AttentionConfig, tensor: Any) -> Any:
    """Give a tensor both leading axes. Ragged rows are addressed by query alone."""
    if tensor is None or config.mode in ("drafts", "beams"):
        return tensor
    shape, stride = list(tensor.shape), list(tensor.stride)
    if config.mode == "ragged":
        # The first extent still tells whether an optional tensor was given.
        shape.insert(0, shape[0])
        stride.insert(0, 0)
    else:
        shape.insert(1, 1)
        stride.insert(1, 0)
    return cute.make_tensor(tensor.iterator, cute.make_layout(tuple(shape), stride=tuple(stride)))


def _token_major(config: AttentionConfig, cache: cute.Tensor, head_major: Any) -> cute.Tensor:
    """One layout for NHD and HND, built from the caller's strides."""
    vector = 16 // dtype_bytes(config.cache_dtype)
    pages, first, second, channels = cache.shape
    # An axis of size 1 may come with any stride, which TMA would refuse.
    by_page, by_first, by_second = (
        select(cache.shape[axis] == 1, Int64(vector), cache.stride[axis]) for axis in range(3)
    )
    tokens, heads = select(head_major, second, first), select(head_major, first, second)
    by_token, by_head, by_page = (
        cute.assume(stride, divby=vector)
        for stride in (
            select(head_major, by_second, by_first),
            select(head_major, by_first, by_second),
            by_page,
        )
    )
    layout = cute.make_layout(
        (tokens, channels, heads, pages), stride=(by_token, 1, by_head, by_page)
    )
    return cute.make_tensor(cache.iterator, layout)


def make_arguments(config: AttentionConfig, given: Operands, settings: Settings) -> Arguments:
    head_major = settings.head_major != 0
    # The boundary depends on the buffer alone, so no call writes partials over another's counters.
    counter_bytes = given.workspace.shape[0] // (16 * WORKSPACE_PER_COUNTER_BYTE) * 16
    workspace = given.workspace.iterator
    capacity = given.page_table.shape[-1] << settings.page_shift
    if config.mode == "beams":
        capacity = cutlass.min(capacity, given.indirection.shape[2])
    return Arguments(
        q=_by_request_and_query(config, given.q),
        k_cache=_token_major(config, given.k_cache, head_major),
        v_cache=_token_major(config, given.v_cache, head_major),
        page_table=given.page_table,
        seq_lens=given.seq_lens,
        out=_by_request_and_query(config, given.out),
        lse=_by_request_and_query(config, given.lse),
        counters=cute.recast_ptr(workspace, dtype=Int32),
        partials=aligned(workspace + counter_bytes, 16),
        sinks=given.sinks,
        softmax_scale=Scale(given.softmax_scale, given.softmax_scale_tensor),
        k_scale=Scale(given.k_scale, given.k_scale_tensor),
        v_scale=Scale(given.v_scale, given.v_scale_tensor),
        out_scale=Scale(given.out_scale, given.out_scale_tensor),
        q_scale=Scale(given.q_scale, given.q_scale_tensor) if config.latent else None,
        draft_mask=_by_request_and_query(config, given.draft_mask),
        cu_seqlens_q=given.cu_seqlens_q,
        rope=given.rope,
        positions=given.positions,
        indirection=given.indirection,
        context_lens=given.context_lens,
        capacity=capacity,
        settings=settings,
    )
