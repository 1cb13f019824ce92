"""What the host can verify about an attention call."""

from typing import Any

import torch

from cute_kernels.attention.config import Mode
from cute_kernels.launch.attention.call import AttentionCall, Problem
from cute_kernels.launch.checks import (
    FP8,
    HALF_DTYPES,
    INDEX_DTYPES,
    INT32_MAX,
    check_choice,
    check_dense_rows,
    check_dtype,
    check_integer,
    check_number,
    check_scale,
    check_tensor,
    check_writable,
    dtype_name,
    refuse,
    row_alignment,
)

BYTE_DTYPES = (FP8, torch.int8)
PAGE_SIZES = (8, 16, 32, 64, 128, 256)
MAX_HEAD_DIM = 256
MAX_DRAFTS = 64
MAX_BEAMS = 16
MAX_CAPACITY = 2**30
SPLIT_MULTIPLE = 256


def kv_heads_of(call: AttentionCall) -> int:
    return call.k_cache.shape[1 if call.kv_layout == "HND" else 2]


def check_cache_memory(name: str, cache: torch.Tensor, page_size: int) -> None:
    check_choice(f"{name}'s page size", page_size, PAGE_SIZES)
    check_dense_rows(name, cache)
    if 0 in cache.shape:
        refuse(f"{name}'s shape", list(cache.shape), "at least one page and one head")
    if row_alignment(cache) < 16:
        came = f"aligned to {row_alignment(cache)} bytes (strides {cache.stride()})"
        refuse(name, came, "an address and strides that are multiples of 16 bytes")


def check_head_size(name: str, head_dim: int, cache_dtype: torch.dtype) -> None:
    multiple = 16 // cache_dtype.itemsize
    if not 0 < head_dim <= MAX_HEAD_DIM or head_dim % multiple:
        accepted = f"a multiple of {multiple} up to {MAX_HEAD_DIM} with a {cache_dtype} cache"
        refuse(name, head_dim, accepted)


def _check_caches(call: AttentionCall, name: str) -> int:
    """Returns the page size."""
    q, head_dim = call.q, call.q.shape[-1]
    check_choice("kv_layout", call.kv_layout, ("NHD", "HND"))
    middle = ("Hkv", "P") if call.kv_layout == "HND" else ("P", "Hkv")
    dtypes, shape = (q.dtype, *BYTE_DTYPES), ("pages", *middle, head_dim)
    check_tensor("k_cache", call.k_cache, dtypes, shape, device=q.device)
    check_tensor("v_cache", call.v_cache, [call.k_cache.dtype], call.k_cache.shape, device=q.device)
    check_head_size(f"{name}'s head size", head_dim, call.k_cache.dtype)
    page_size = call.k_cache.shape[1 + middle.index("P")]
    check_cache_memory("k_cache", call.k_cache, page_size)
    check_cache_memory("v_cache", call.v_cache, page_size)
    return page_size


def _check_drafts(call: AttentionCall) -> tuple[Mode, int, int]:
    """Returns the mode, the batch size and the most queries in a request."""
    q, device = call.q, call.q.device
    mode: Mode
    if call.cu_seqlens_q is not None:
        check_tensor("q", q, HALF_DTYPES, ("N", "Hq", "D"))
        check_tensor("seq_lens", call.seq_lens, INDEX_DTYPES, ("B",))
        check_integer("max_seqlen_q", call.max_seqlen_q, 1, MAX_DRAFTS)
        mode, batch, queries = "ragged", call.seq_lens.shape[0], int(call.max_seqlen_q or 0)
        check_tensor("cu_seqlens_q", call.cu_seqlens_q, [torch.int32], [batch + 1], device=device)
    elif call.max_seqlen_q is not None:
        refuse("max_seqlen_q", call.max_seqlen_q, "None, without cu_seqlens_q")
    elif q.ndim == 4:
        mode, batch, queries = "drafts", q.shape[0], q.shape[1]
        check_integer("q's draft count", queries, 0, MAX_DRAFTS)
    elif call.draft_mask is not None:
        refuse("q's shape", list(q.shape), "[B, T, Hq, D] with a draft_mask, or cu_seqlens_q")
    else:
        mode, batch, queries = "single", q.shape[0], 1
    if call.draft_mask is not None:
        shape = (*q.shape[:-2], -(-queries // 32))
        check_tensor("draft_mask", call.draft_mask, INDEX_DTYPES, shape, device=device)
    return mode, batch, queries


def _check_append(call: AttentionCall) -> None:
    qkv, table = call.q, call.rope_cos_sin
    check_choice("rope_style", call.rope_style, ("neox", "gptj"))
    check_writable("k_cache", call.k_cache)
    check_writable("v_cache", call.v_cache)
    if table is not None:
        shapes = ("rows", "R"), ("rows", "R / 2", 2)
        check_tensor("rope_cos_sin", table, (torch.float32, qkv.dtype), *shapes, device=qkv.device)
        rotated = table.shape[1] * (table.ndim - 1)
        if table.shape[0] == 0 or rotated % 2 or not 0 < rotated <= qkv.shape[-1]:
            accepted = f"at least one row, and an even R from 2 to the head size, {qkv.shape[-1]}"
            refuse("rope_cos_sin's shape", list(table.shape), accepted)
    if call.positions is not None:
        if table is None:
            refuse("positions", "given", "None, without rope_cos_sin")
        dtypes = (torch.int32, torch.int64)
        check_tensor("positions", call.positions, dtypes, qkv.shape[:1], device=qkv.device)


def _check_beams(call: AttentionCall) -> None:
    batch, beams = call.q.shape[:2]
    device = call.q.device
    check_integer("q's beam count", beams, 0, MAX_BEAMS)
    tables = (batch, beams, "M"), (batch, beams, 2, "M")
    check_tensor("page_table", call.page_table, [torch.int32], *tables, device=device)
    shape = (batch, beams, "capacity")
    check_tensor("cache_indirection", call.cache_indirection, INDEX_DTYPES, shape, device=device)
    check_tensor("seq_lens", call.seq_lens, INDEX_DTYPES, [batch], [batch, beams], device=device)
    if call.context_lens is not None:
        shapes = [batch], [batch, beams]
        check_tensor("context_lens", call.context_lens, INDEX_DTYPES, *shapes, device=device)


def check_tables(call: Any, batch: int) -> None:
    device = call.q.device
    check_tensor("page_table", call.page_table, [torch.int32], (batch, "M"), device=device)
    check_tensor("seq_lens", call.seq_lens, INDEX_DTYPES, [batch], device=device)


def check_capacity(batch: int, queries: int, capacity: int) -> None:
    if capacity > MAX_CAPACITY or batch * queries * (capacity // 32 + 2) > INT32_MAX // 2:
        came = f"{capacity} tokens for each of {batch} requests"
        refuse("page_table's capacity", came, "at most 2^30 tokens a request and 2^35 in all")


def check_splitting(call: Any) -> None:
    check_choice("return_lse", call.return_lse, (False, True))
    if call.split_size is not None:
        check_integer("split_size", call.split_size, SPLIT_MULTIPLE, MAX_CAPACITY)
        if call.split_size % SPLIT_MULTIPLE:
            refuse("split_size", call.split_size, f"a multiple of {SPLIT_MULTIPLE}")
    if call.workspace is not None:
        workspace = call.workspace
        check_tensor("workspace", workspace, [torch.uint8], ["bytes"], device=call.q.device)
        if not workspace.is_contiguous() or row_alignment(workspace) < 16:
            refuse("workspace", "a strided or misaligned view", "one from attention_workspace()")


def check_out(call: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
    if call.out is not None:
        check_tensor("out", call.out, dtypes, shape, device=call.q.device)
        check_dense_rows("out", call.out)
        check_writable("out", call.out)


def _check_options(call: AttentionCall, q_heads: int, appends: bool) -> torch.dtype:
    """Returns the output's dtype."""
    q, device = call.q, call.q.device
    if call.softmax_scale is not None:
        check_scale("softmax_scale", call.softmax_scale, device)
    check_scale("k_scale", call.k_scale, device, divisor=appends)
    check_scale("v_scale", call.v_scale, device, divisor=appends)
    check_scale("out_scale", call.out_scale, device, divisor=True)
    if call.window_size is not None:
        check_integer("window_size", call.window_size, 1)
    if call.softcap is not None:
        check_number("softcap", call.softcap)
        if call.softcap < 0:
            refuse("softcap", call.softcap, "a positive number, or None or 0 for no cap")
    if call.sinks is not None:
        check_tensor("sinks", call.sinks, [torch.float32], [q_heads], device=device)
    check_splitting(call)

    dtypes = (q.dtype, *BYTE_DTYPES)
    check_out(call, dtypes, (*q.shape[:-2], q_heads, q.shape[-1]))
    if call.out_dtype is not None:
        check_dtype("out_dtype", call.out_dtype, dtypes)
        if call.out is not None and call.out.dtype != call.out_dtype:
            refuse("out_dtype", call.out_dtype, f"None, or out's dtype, {call.out.dtype}")
    return (call.out_dtype or q.dtype) if call.out is None else call.out.dtype


def check_attention(call: AttentionCall, variant: str) -> Problem:
    """`variant` is "decode", "append" or "beams"."""
    q, name = call.q, "qkv" if variant == "append" else "q"
    shapes: dict[str, list[tuple[str, ...]]] = {
        "decode": [("B", "Hq", "D"), ("B", "T", "Hq", "D")],
        "append": [("B", "Hq + 2 * Hkv", "D")],
        "beams": [("B", "W", "Hq", "D")],
    }
    check_tensor(name, q, HALF_DTYPES, *shapes[variant])
    page_size = _check_caches(call, name)
    kv_heads = kv_heads_of(call)
    q_heads = q.shape[-2] - (2 * kv_heads if variant == "append" else 0)
    if q_heads <= 0 or q_heads % kv_heads:
        accepted = f"a positive multiple of the {kv_heads} KV heads of a {call.kv_layout} cache"
        refuse(f"{name}'s number of query heads", q_heads, accepted)

    mode: Mode
    if variant == "beams":
        mode, batch, queries = "beams", q.shape[0], q.shape[1]
        _check_beams(call)
    else:
        mode, batch, queries = _check_drafts(call)
        check_tables(call, batch)
    if variant == "append":
        mode = "append"
        _check_append(call)
    capacity = call.page_table.shape[-1] * page_size
    check_capacity(batch, queries if mode == "beams" else 1, capacity)
    out_dtype = _check_options(call, q_heads, appends=mode == "append")
    return Problem(
        mode=mode,
        q_dtype=dtype_name(q.dtype),
        cache_dtype=dtype_name(call.k_cache.dtype),
        out_dtype=dtype_name(out_dtype),
        rope_dtype="float32" if call.rope_cos_sin is None else dtype_name(call.rope_cos_sin.dtype),
        batch=batch,
        kv_heads=kv_heads,
        group=q_heads // kv_heads,
        queries=queries,
        head_dim=q.shape[-1],
        page_size=page_size,
        capacity=capacity,
        softcap=bool(call.softcap),
        shared_context=call.context_lens is not None,
        split_size=None if call.split_size is None else int(call.split_size),
        kernel=call.kernel,
    )
