"""DeepSeek-V3's expert routing, in fp32 as it is defined."""

from typing import Any

import torch
from torch import Tensor


def _best_first(keys: Tensor) -> Tensor:
    """Ties go to the lower index, and NaN counts as -inf."""
    return keys.masked_fill(keys.isnan(), -torch.inf).argsort(dim=-1, descending=True, stable=True)


def route(call: Any) -> tuple[Tensor, Tensor]:
    scores = call.logits.float().sigmoid()
    keys = scores + call.bias.float()
    scores, keys = scores.masked_fill(keys.isnan(), 0.0), keys.masked_fill(keys.isnan(), -torch.inf)
    grouped = keys.unflatten(1, (call.n_group, -1))
    kept = _best_first(grouped.topk(2).values.sum(-1))[:, : call.topk_group].sort().values
    size = grouped.shape[-1]
    candidates = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(1)
    ids = candidates.gather(1, _best_first(keys.gather(1, candidates))[:, : call.topk])
    weights = scores.gather(1, ids)
    divisor = weights.sum(1, keepdim=True) + 1e-20 if call.renormalize else 1.0
    return weights * call.routed_scaling_factor / divisor, ids.int()
