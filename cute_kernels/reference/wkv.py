"""RWKV-7's WKV in float64, a step at a time."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor


def recur(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """y and the new state, from a [B, H, 64, 64] state and [B, T, 64 * H] inputs."""
    state = state.double()
    r, w, k, v, a, b = (x.double().unflatten(2, (-1, 1, 64)) for x in inputs)
    decay = torch.exp(-math.exp(-0.5) * w.sigmoid())
    y = torch.empty_like(r)
    for t in range(r.shape[1]):
        state = state * decay[:, t] + state @ a[:, t].mT * b[:, t] + v[:, t].mT * k[:, t]
        y[:, t] = r[:, t] @ state.mT
    return y.flatten(2), state


def run(call: Any) -> None:
    inputs, rows = (call.r, call.w, call.k, call.v, call.a, call.b), list(range(len(call.r)))
    sequences: list[Any] = rows
    if call.cu_seqlens is not None:
        bounds = call.cu_seqlens.clamp(0, len(rows)).tolist()
        sequences = [slice(*pair) for pair in itertools.pairwise(bounds)]
    slots = range(len(sequences)) if call.state_indices is None else call.state_indices.tolist()
    call.out.zero_()
    for tokens, slot in zip(sequences, slots, strict=True):
        if 0 <= slot < len(call.state):
            y, state = recur(call.state[slot][None], *(x[tokens][None] for x in inputs))
            call.out[tokens], call.state[slot] = y[0], state[0]
