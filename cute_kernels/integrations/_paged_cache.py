"""A transformers cache whose layers are paged, and hold no padding."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

import cute_kernels as ck
from cute_kernels.reference.numeric import indexable, round_to

PAGE_SIZE = 64
# Later tokens may be this much larger than the prompt's largest before FP8 saturates.
FP8_HEADROOM = 4.0


class Sequences:
    """What all layers share. transformers counts padded columns; the cache counts real tokens."""

    def __init__(self, dtype: torch.dtype | None, reserved: int) -> None:
        self.dtype, self.reserved = dtype, reserved
        self.columns = self.capacity = 0
        self.decoding = False

    def start_step(self, batch: int, new: int, mask: Tensor | None, device: torch.device) -> None:
        self.decoding = new == 1 and self.columns > 0
        self.columns += new
        if self.columns >= self.capacity or batch != len(self.page_table):
            # The last slot is spare: padding is written there.
            wanted = max(
                self.reserved,
                self.capacity - 1,
                2 * self.columns if self.columns > self.reserved else 0,
            )
            pages = wanted // PAGE_SIZE + 1
            self.capacity = pages * PAGE_SIZE
            self.page_table: Tensor = (
                torch.arange(batch * pages, device=device).int().view(batch, pages)
            )
        if self.decoding:
            self.lengths += 1
            return
        real = torch.ones(batch, self.columns, device=device) if mask is None else mask.to(device)
        counts = (real != 0).cumsum(1)
        self.slots = torch.where(real != 0, counts - 1, self.capacity - 1)
        self.lengths: Tensor = counts[:, -1].int()


class PagedLayer(DynamicLayer):
    """`keys` and `values` are [B, capacity, Hkv, D]: each request's pages lie in order."""

    keys: Any
    values: Any
    is_initialized: bool

    def __init__(self, sequences: Sequences, leads: bool) -> None:
        super().__init__()
        self.sequences, self.leads = sequences, leads  # the leader updates what all layers share
        self.columns = 0
        self.scales: list[Any] = [1.0, 1.0]

    def _make_room(self, new: tuple[Tensor, Tensor]) -> None:
        batch, heads, _, head_dim = new[0].shape
        shape, dtype = (
            (batch, self.sequences.capacity, heads, head_dim),
            self.sequences.dtype or new[0].dtype,
        )
        if self.is_initialized and self.keys.shape == shape:
            return
        stores = [x.new_zeros(shape, dtype=dtype) for x in new]
        if self.is_initialized:
            for store, old in zip(stores, (self.keys, self.values), strict=True):
                store[:, : old.shape[1]] = old
        elif dtype == torch.float8_e4m3fn:
            self.scales = [
                x.abs().amax().float().clamp(min=1e-6) * (FP8_HEADROOM / 448) for x in new
            ]
        self.keys, self.values = stores
        self.device, self.is_initialized = new[0].device, True

    def update(
        self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Prefill gets dense K and V back. A decode step is stored later, by `attend`."""
        self._make_room((keys, values))
        past, self.columns = self.columns, self.columns + keys.shape[2]
        if self.sequences.decoding:
            keys.paged_layer = self  # type: ignore[attr-defined]
            return keys, values
        slots, dense = self.sequences.slots, []
        requests = torch.arange(len(slots), device=slots.device)[:, None]
        for store, new, scale in zip(
            (self.keys, self.values), (keys, values), self.scales, strict=True
        ):
            stored = round_to(new.transpose(1, 2).float() / scale, store.dtype)
            indexable(store)[requests, slots[:, past:]] = indexable(stored)
            earlier = indexable(store)[requests, slots[:, :past]].view(store.dtype).float() * scale
            dense.append(torch.cat([earlier.to(new.dtype).transpose(1, 2), new], 2))
        return dense[0], dense[1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Append one token a request and attend. All are [B, heads, 1, D]."""
        k_cache, v_cache = (x.view(-1, PAGE_SIZE, *x.shape[2:]) for x in (self.keys, self.values))
        return ck.xqa_append_decode(
            torch.cat([q, k, v], 1).squeeze(2),
            k_cache,
            v_cache,
            self.sequences.page_table,
            self.sequences.lengths,
            k_scale=self.scales[0],
            v_scale=self.scales[1],
            **options,
        )

    def get_seq_length(self) -> int:
        return self.columns

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            indices = indices.to(self.keys.device)
            self.keys, self.values = (
                indexable(x)[indices].view(x.dtype) for x in (self.keys, self.values)
            )
            if self.leads:
                self.sequences.lengths = self.sequences.lengths[indices]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def crop(self, count: int) -> None:
        """A negative count removes that many tokens, and a positive one keeps that many."""
        removed = min(-count, self.columns) if count <= 0 else max(self.columns - count, 0)
        self.columns -= removed
        if self.leads and removed:
            self.sequences.columns -= removed
            self.sequences.lengths -= removed

    def reset(self) -> None:
        self.crop(-self.columns)
        self.is_initialized = False
