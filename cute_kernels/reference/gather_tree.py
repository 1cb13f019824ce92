"""Beam finalisation, a step at a time."""

from typing import Any

import torch
from torch import Tensor


def trace(ids: Tensor, parents: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Row k follows slot k back from `starts[b, k]`. Where it has no token it gets `ends[b]`."""
    beams = ids.shape[1]
    slots = torch.arange(beams, device=ids.device).expand(starts.shape)
    broken = torch.zeros_like(starts, dtype=torch.bool)
    traced = torch.empty_like(ids)
    for t in reversed(range(ids.shape[2])):
        started = starts > t
        traced[..., t] = torch.where(started & ~broken, ids[..., t].gather(1, slots), ends[:, None])
        parent = parents[..., t].gather(1, slots)
        broken = broken | (started & ((parent < 0) | (parent >= beams)))
        slots = torch.where(started & ~broken, parent, slots)
    return traced


def _normed(call: Any, counts: Tensor) -> Tensor:
    penalty = torch.as_tensor(call.length_penalty, dtype=torch.float32, device=counts.device)
    return call.cum_log_probs / counts.clamp(min=1).float() ** penalty.reshape(-1, 1)


def _best_first(scores: Tensor, exists: Tensor) -> Tensor:
    order = scores.masked_fill(scores.isnan(), -torch.inf).argsort(
        dim=1, descending=True, stable=True
    )
    tier = torch.where(exists, scores.isnan().int(), 2)
    return order.gather(1, tier.gather(1, order).argsort(dim=1, stable=True))


def _without_pool(call: Any, lengths: Tensor) -> tuple[Tensor, ...]:
    steps, ends = call.output_ids.shape[2], call.end_ids[:, None, None]
    longest = lengths.amax(1, keepdim=True).expand_as(lengths)
    ids = trace(call.output_ids, call.parent_ids, longest, call.end_ids)
    prompts = torch.zeros_like(lengths) if call.input_lengths is None else call.input_lengths
    prompts = prompts.clamp(0, steps)
    generated = torch.arange(steps, device=ids.device) >= prompts.clamp(min=1)[..., None]
    ids = torch.where(((ids == ends) & generated).cumsum(2) > 0, ends, ids)
    scores = normed = torch.zeros_like(lengths, dtype=torch.float32)
    if call.cum_log_probs is not None:
        scores, normed = call.cum_log_probs, _normed(call, lengths - prompts)
    return ids, lengths, scores, normed, torch.ones_like(lengths, dtype=torch.bool)


def _with_pool(call: Any, lengths: Tensor) -> tuple[Tensor, ...]:
    ids = trace(call.output_ids, call.parent_ids, lengths, call.end_ids)
    counts = lengths - 1 if call.finished is None else lengths - 1 + call.finished
    entries = torch.arange(call.pool_output_ids.shape[1], device=ids.device)
    pairs = (
        (call.pool_output_ids, ids),
        (call.pool_sequence_lengths.clamp(0, ids.shape[2]), lengths),
        (call.pool_cum_log_probs, call.cum_log_probs),
        (call.pool_normed_scores, _normed(call, counts)),
        (entries < call.pool_num_beams[:, None], ~call.pool_is_done[:, None].expand_as(lengths)),
    )
    return tuple(torch.cat(pair, 1) for pair in pairs)


def run(call: Any) -> None:
    ids, scores = call.output_ids, call.cum_log_probs
    _, beams, steps = ids.shape
    lengths = call.sequence_lengths.clamp(0, steps)
    if beams > 1:
        candidates = _without_pool if call.pool_output_ids is None else _with_pool
        ids, lengths, scores, normed, exists = candidates(call, lengths)
        order = _best_first(normed, exists)[:, :beams]
        lengths = lengths.masked_fill(~exists, 0).gather(1, order)
        scores = scores.masked_fill(~exists, -torch.inf).gather(1, order)
        inside = torch.arange(steps, device=ids.device) < lengths[..., None]
        ids = torch.where(
            inside, ids.take_along_dim(order[..., None], 1), call.end_ids[:, None, None]
        )
    call.out_ids.copy_(ids)
    call.out_lengths.copy_(lengths)
    if call.out_scores is not None:
        call.out_scores.copy_(scores)
