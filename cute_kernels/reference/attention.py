"""Paged decode attention in float64, a request at a time.

`call` is any object with the public functions' arguments as attributes; `qkv` goes by `q`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from cute_kernels.reference.numeric import indexable, round_to, scale_value


def run(call: Any, variant: str) -> None:
    if variant == "append":
        call = call._replace(q=append(call))
    out, lse = beam_decode(call) if variant == "beams" else decode(call)
    call.out.copy_(round_to(out, call.out.dtype))
    if call.lse is not None:
        call.lse.copy_(lse)


def _caches(call: Any) -> list[Tensor]:
    """K and V as [pages, P, Hkv, D]."""
    caches = [call.k_cache, call.v_cache]
    return [cache.transpose(1, 2) for cache in caches] if call.kv_layout == "HND" else caches


def _lengths(call: Any) -> list[int]:
    capacity = call.page_table.shape[-1] * _caches(call)[0].shape[1]
    if call.cache_indirection is not None:
        capacity = min(capacity, call.cache_indirection.shape[-1])
    lengths = call.seq_lens if call.seq_lens.ndim == 1 else call.seq_lens[:, 0]
    return [min(max(length, 0), capacity) for length in lengths.tolist()]


def _gather(cache: Tensor, pages: Tensor, tokens: Tensor) -> Tensor:
    """[tokens, Hkv, D]. A page outside the cache reads as zeros."""
    valid = (pages >= 0) & (pages < cache.shape[0])
    rows = indexable(cache)[pages.long() * valid, tokens % cache.shape[1]].view(cache.dtype)
    return rows.double().masked_fill_(~valid[:, None, None], 0.0)


def _attend(call: Any, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """`q` is [T, Hq, D], `k` and `v` are [tokens, Hkv, D], and `visible` is [T, tokens]."""
    scale = scale_value(q.shape[-1] ** -0.5 if call.softmax_scale is None else call.softmax_scale)
    grouped = q.double().unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("qhgd,thd->qhgt", grouped, k) * (
        scale * scale_value(call.q_scale) * scale_value(call.k_scale)
    )
    if call.softcap:
        logits = call.softcap * torch.tanh(logits / call.softcap)
    logits = logits.masked_fill(~visible[:, None, None], -torch.inf)
    lse = logits.logsumexp(-1)
    if call.sinks is not None:
        lse = torch.logaddexp(lse, call.sinks.double().reshape(k.shape[1], -1))
    weights = (logits - lse.masked_fill(lse == -torch.inf, 0.0)[..., None]).exp()
    out = torch.einsum("qhgt,thd->qhgd", weights, v)
    out = out * (scale_value(call.v_scale) / scale_value(call.out_scale))
    return out.flatten(1, 2), lse.flatten(1, 2)


def _tokens(call: Any, length: int, queries: int) -> Tensor:
    """The positions that some row may see."""
    start = 0 if call.window_size is None else max(length - queries - call.window_size + 1, 0)
    return torch.arange(start, length, device=call.q.device)


def _visible(call: Any, tokens: Tensor, length: int, queries: int, mask: Tensor | None) -> Tensor:
    prefix = length - queries
    positions = prefix + torch.arange(queries, device=tokens.device)[:, None]
    if mask is None:
        visible = tokens <= positions
    else:
        drafts = (tokens - prefix).clamp(min=0)
        bits = mask.view(torch.int32)[:, drafts // 32] >> (drafts % 32) & 1
        visible = ((tokens < prefix) | (bits != 0)) & (positions >= 0)
    if call.window_size is not None:
        visible &= tokens > positions - min(call.window_size, length + queries)
    return visible


def _rows_of_requests(call: Any) -> list[Any]:
    """For each request, the index that picks its [T, ...] rows out of q."""
    if call.cu_seqlens_q is not None:
        bounds = call.cu_seqlens_q.clamp(0, len(call.q)).tolist()
        pairs = itertools.pairwise(bounds)
        return [slice(first, min(stop, first + call.max_seqlen_q)) for first, stop in pairs]
    return [b if call.q.ndim == 4 else slice(b, b + 1) for b in range(len(call.q))]


def _blank_results(call: Any) -> tuple[Tensor, Tensor]:
    rows = call.q.shape[:-1]
    out = call.q.new_zeros((*rows, call.v_cache.shape[-1]), dtype=torch.float64)
    return out, out.new_full(rows, -torch.inf)


def decode(call: Any) -> tuple[Tensor, Tensor]:
    """The unrounded output, and the lse."""
    out, lse = _blank_results(call)
    caches = _caches(call)
    for b, (rows, length) in enumerate(zip(_rows_of_requests(call), _lengths(call), strict=True)):
        q = call.q[rows]
        if len(q):
            tokens = _tokens(call, length, len(q))
            pages = call.page_table[b, tokens // caches[0].shape[1]]
            k, v = (_gather(cache, pages, tokens) for cache in caches)
            mask = None if call.draft_mask is None else call.draft_mask[rows]
            visible = _visible(call, tokens, length, len(q), mask)
            out[rows], lse[rows] = _attend(call, q, k, v, visible)
    return out, lse


def beam_decode(call: Any) -> tuple[Tensor, Tensor]:
    out, lse = _blank_results(call)
    caches, beams = _caches(call), call.q.shape[1]
    table = call.page_table if call.page_table.ndim == 4 else call.page_table[:, :, None]
    for b, length in enumerate(_lengths(call)):
        tokens = _tokens(call, length, 1)
        visible = torch.ones_like(tokens, dtype=torch.bool)[None]
        for w in range(beams):
            source = call.cache_indirection.view(torch.int32)[b, w, tokens].long()
            valid = (source >= 0) & (source < beams)
            pages = table[b, source * valid, :, tokens // caches[0].shape[1]]
            pages = pages.masked_fill(~valid[:, None], -1)
            k, v = _gather(caches[0], pages[:, 0], tokens), _gather(caches[1], pages[:, -1], tokens)
            out[b, w : w + 1], lse[b, w : w + 1] = _attend(
                call, call.q[b, w : w + 1], k, v, visible
            )
    return out, lse


def _rotate(call: Any, heads: Tensor, positions: Tensor) -> Tensor:
    """`heads` is [B, H, D]. The result is fp32."""
    heads, table = heads.double(), call.rope_cos_sin
    if table is not None:
        angles = table[positions.clamp(0, len(table) - 1)].double()[:, None]
        cos, sin = angles.unbind(-1) if table.ndim == 3 else angles.chunk(2, -1)
        pairs = cos.shape[-1]
        if call.rope_style == "neox":
            x, y = heads[..., :pairs], heads[..., pairs : 2 * pairs]
        else:
            x, y = heads[..., 0 : 2 * pairs : 2], heads[..., 1 : 2 * pairs : 2]
        x[...], y[...] = x * cos - y * sin, x * sin + y * cos
    return heads.float()


def append(call: Any) -> Tensor:
    """Store the new K and V in the caches, and return the rotated Q."""
    caches, lengths = _caches(call), _lengths(call)
    pages, page_size, kv_heads, _ = caches[0].shape
    positions = call.positions
    if positions is None:
        positions = torch.tensor(lengths, device=call.q.device) - 1
    rotated = _rotate(call, call.q[:, :-kv_heads], positions)
    new = rotated[:, -kv_heads:], call.q[:, -kv_heads:].float()
    for cache, values, scale in zip(caches, new, (call.k_scale, call.v_scale), strict=True):
        # A tensor divisor, because CUDA turns division by a number into a multiplication.
        stored = indexable(round_to(values / values.new_tensor(scale_value(scale)), cache.dtype))
        for b, length in enumerate(lengths):
            page = int(call.page_table[b, (length - 1) // page_size]) if length else -1
            if 0 <= page < pages:
                indexable(cache)[page, (length - 1) % page_size] = stored[b]
    return rotated[:, :-kv_heads].to(call.q.dtype)
