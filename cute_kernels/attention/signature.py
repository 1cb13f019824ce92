"""The order of an attention kernel's arguments, shared by the host and the compiler."""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """An absent tensor is empty, or None where the mode never uses it."""

    q: Any
    k_cache: Any
    v_cache: Any
    page_table: Any
    seq_lens: Any
    out: Any
    lse: Any
    workspace: Any
    sinks: Any
    softmax_scale: Any
    softmax_scale_tensor: Any
    k_scale: Any
    k_scale_tensor: Any
    v_scale: Any
    v_scale_tensor: Any
    out_scale: Any
    out_scale_tensor: Any
    q_scale: Any
    q_scale_tensor: Any
    draft_mask: Any
    cu_seqlens_q: Any
    rope: Any  # [positions, pairs, (cos, sin)]
    positions: Any  # [requests, 32-bit words], low word first
    indirection: Any
    context_lens: Any
    pdl: Any


class Settings(NamedTuple):
    """The scalars that follow from a call's shapes and options."""

    head_major: Any
    unsigned_lengths: Any
    page_shift: Any
    group: Any  # query heads for each KV head
    queries: Any  # the most drafts or beams that a request has
    row_tiles: Any
    shares: Any
    window: Any
    split_tiles: Any
    beams_per_tile: Any
    interleaved_rope: Any
    softcap: Any
