"""FlashInfer 0.7.8's signatures. Its workspaces and semaphores are accepted and left alone."""

from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.compat._views import shaped
from cute_kernels.launch.checks import refuse

__all__ = [
    "fused_add_rmsnorm",
    "fused_topk_deepseek",
    "rmsnorm",
    "xqa",
    "xqa_batch_decode_with_kv_cache",
    "xqa_mla",
]


def _refuse_given(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            refuse(name, "given", f"None, since {reason}")


def _without_beam_axis(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim < 2 or tensor.shape[1] != 1:
        refuse(f"{name}'s shape", list(tensor.shape), "a beam axis of size 1 after the batch")
    return tensor.squeeze(1)


def _drafts(q: Tensor, mask: Tensor | None, offsets: Tensor | None, count: int) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if mask is not None and count > 1:
        options["draft_mask"] = shaped(
            "mask", mask.view(torch.int32), *q.shape[:-2], -(-count // 32)
        )
    if offsets is not None:
        signed = offsets.view(torch.int32) if offsets.dtype == torch.uint32 else offsets
        options |= {"cu_seqlens_q": signed, "max_seqlen_q": count}
    return options


def xqa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    output: Tensor,
    workspace_buffer: Tensor,
    semaphores: Tensor,
    num_kv_heads: int,
    page_size: int,
    sinks: Tensor | None = None,
    q_scale: float | Tensor = 1.0,
    kv_scale: float | Tensor = 1.0,
    sliding_win_size: int = 0,
    kv_layout: str = "NHD",
    sm_count: int | None = None,
    enable_pdl: bool | None = None,
    rcp_out_scale: float = 1.0,
    q_seq_len: int = 1,
    mask: Tensor | None = None,
    *,
    q_cu_seq_lens: Tensor | None = None,
    k_sf_cache: Tensor | None = None,
    v_sf_cache: Tensor | None = None,
) -> None:
    _refuse_given("NVFP4 is not supported", k_sf_cache=k_sf_cache, v_sf_cache=v_sf_cache)
    stated = (num_kv_heads, page_size) if kv_layout == "HND" else (page_size, num_kv_heads)
    if k_cache.shape[1:3] != stated:
        accepted = f"one with num_kv_heads={num_kv_heads} and page_size={page_size}, in {kv_layout}"
        refuse("k_cache's shape", list(k_cache.shape), accepted)
    if q_cu_seq_lens is None:
        q, output = _without_beam_axis("q", q), _without_beam_axis("output", output)
    cache_scale = kv_scale if k_cache.element_size() == 1 else 1.0
    ck.xqa_decode(
        q,
        k_cache,
        v_cache,
        page_table,
        shaped("seq_lens", seq_lens, len(page_table)),
        softmax_scale=q_scale * q.shape[-1] ** -0.5,
        k_scale=cache_scale,
        v_scale=cache_scale,
        window_size=sliding_win_size or None,
        sinks=None if sinks is None else sinks.reshape(-1),
        kv_layout=kv_layout,
        out=output,
        out_scale=1 / rcp_out_scale if output.element_size() == 1 else 1.0,
        enable_pdl=enable_pdl,
        **_drafts(q, mask, q_cu_seq_lens, q_seq_len),
    )


def xqa_mla(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    output: Tensor,
    workspace_buffer: Tensor,
    semaphores: Tensor,
    page_size: int,
    q_scale: float | Tensor = 1.0,
    kv_scale: float | Tensor = 1.0,
    sm_count: int | None = None,
    enable_pdl: bool | None = None,
) -> None:
    same_rows = v_cache.stride(0) == k_cache.stride(0)
    if not torch.compiler.is_compiling() and (
        v_cache.data_ptr() != k_cache.data_ptr() or not same_rows
    ):
        refuse("v_cache", "a separate tensor", "the same memory as k_cache")
    cache = k_cache.unflatten(0, (-1, page_size)) if k_cache.ndim == 2 else k_cache
    ck.mla_decode(
        _without_beam_axis("q", q),
        cache,
        page_table,
        shaped("seq_lens", seq_lens, len(page_table)),
        softmax_scale=1.0,
        q_scale=q_scale,
        kv_scale=kv_scale,
        out=_without_beam_axis("output", output),
        enable_pdl=enable_pdl,
    )


def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: Tensor | tuple[Tensor, Tensor] | None = None,
    q_cu_seq_lens: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, heads, D]; with drafts and no `out`, [B, T, heads, D], like FlashInfer."""
    _refuse_given("NVFP4 is not supported", kv_cache_sf=kv_cache_sf)
    if isinstance(kv_cache, Tensor):
        if kv_cache.ndim != 5 or kv_cache.shape[1] != 2:
            refuse("kv_cache's shape", list(kv_cache.shape), "[pages, 2, ...], or a (K, V) pair")
        kv_cache = kv_cache[:, 0], kv_cache[:, 1]
    count, target = q_len_per_req or 1, out
    if count > 1 and q_cu_seq_lens is None:
        query = query.unflatten(0, (-1, count))
        target = out.unflatten(0, (-1, count)) if out is not None and out.ndim == 3 else out
    result = ck.xqa_decode(
        query,
        *kv_cache,
        block_tables,
        seq_lens,
        softmax_scale=bmm1_scale,
        v_scale=bmm2_scale,
        window_size=window_left + 1 if window_left >= 0 else None,
        sinks=None if sinks is None else sinks.reshape(-1),
        kv_layout=kv_layout,
        out=target,
        enable_pdl=enable_pdl,
        **_drafts(query, mask, q_cu_seq_lens, count),
    )
    return result if out is None else out


def fused_topk_deepseek(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: Tensor,
    topk_indices: Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: Tensor | None = None,
    *,
    backend: str = "default",
) -> None:
    _refuse_given("routing replay is not supported", routing_replay_out=routing_replay_out)
    options = (n_group, topk_group, topk, routed_scaling_factor)
    ck.noaux_tc(scores, bias, *options, out=(topk_values, topk_indices), enable_pdl=launch_with_pdl)


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    return ck.rms_norm(input, weight, eps, out=out, enable_pdl=enable_pdl)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    ck.fused_add_rms_norm(input, residual, weight, eps, enable_pdl=enable_pdl)
