"""Merging attention over shards, in float64."""

import torch
from torch import Tensor


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    lse = lses.double().logsumexp(0)
    weights = (lses - lse.masked_fill(lse == -torch.inf, 0.0)).exp()[..., None]
    return (outs.double().masked_fill(weights == 0, 0.0) * weights).sum(0), lse
