"""DeepSeek-V3's expert router: one warp for each token.

A lane holds adjacent experts of one group, so the lower lane always has the lower expert. It sorts
its keys once; each of the top-k rounds is then one `redux.sync` over the heads of those lists.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from cute_kernels.primitives.numeric import (
    DTYPES,
    LOWEST_KEY,
    divide,
    from_ordered,
    select,
    to_ordered,
)
from cute_kernels.primitives.sync import is_small_launch, wait_for_previous_kernel
from cute_kernels.primitives.tensors import fake_tensor
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run
from cute_kernels.primitives.warp import first_lane, reduce_lanes, warp_index
from cute_kernels.routing.config import RoutingConfig, group_lanes, lane_experts

WARPS = 2  # their keys and scores, up to 16 KB each, fit static shared memory


class Arguments(NamedTuple):
    logits: cute.Tensor
    bias: cute.Tensor
    weights: cute.Tensor
    ids: cute.Tensor
    kept_groups: Int32
    scaling: Float32
    renormalize: Int32


def _sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """The compare-exchanges of Batcher's odd-even merge sort."""
    for merged in (1 << level for level in range((size - 1).bit_length())):
        for gap in (merged >> level for level in range(merged.bit_length())):
            for first in range(gap % merged, size - gap, 2 * gap):
                for low in range(first, min(first + gap, size - gap)):
                    if low // (2 * merged) == (low + gap) // (2 * merged):
                        yield low, low + gap


def _sorted_descending(keys: list[Int32]) -> list[Int32]:
    keys = list(keys)
    for a, b in _sorting_network(len(keys)):
        keys[a], keys[b] = cutlass.max(keys[a], keys[b]), cutlass.min(keys[a], keys[b])
    return keys


class Token(TraceObject):
    def __init__(self, config: RoutingConfig, args: Arguments, token: Int32) -> None:
        self.config, self.args, self.token = config, args, token
        self.lane = cute.arch.lane_idx()
        self.lanes = group_lanes(config.groups)
        self.count = lane_experts(config.experts, config.groups)
        self.group = divide(self.lane, self.lanes)
        self.first = self._first_expert(self.lane)
        group_end = (self.group + 1) * (config.experts // config.groups)
        self.limit = (
            None if 32 * self.count == config.experts else cutlass.min(group_end, config.experts)
        )
        layout = cute.make_layout((32, self.count, WARPS))
        self.keys, self.scores = (
            cute.make_tensor(cute.arch.alloc_smem(dtype, cute.size(layout)), layout)[
                None, None, warp_index()
            ]
            for dtype in (Int32, Float32)
        )

    def _first_expert(self, lane: Int32) -> Int32:
        size = self.config.experts // self.config.groups
        return cute.make_layout((self.lanes, 32 // self.lanes), stride=(self.count, size))(lane)

    def runs(self) -> list[Run]:
        rows = self.args.logits[self.token, None], self.args.bias
        return [Run(row, self.first, self.count, self.config.vector, self.limit) for row in rows]

    def _make_keys(self) -> list[Int32]:
        logits, biases = [run.load() for run in self.runs()]
        keys = []
        for index, (logit, bias) in enumerate(zip(logits.widened(), biases.widened(), strict=True)):
            score = cute.arch.rcp_approx(1.0 + cute.math.exp(-logit))
            key = score + bias
            ordered = to_ordered(select(key == key, key, -math.inf))
            if self.limit is not None:
                ordered = select(self.first + index < self.limit, ordered, LOWEST_KEY)
            self.keys[self.lane, index] = ordered
            self.scores[self.lane, index] = select(key == key, score, 0.0)
            keys.append(ordered)
        return keys

    def _group_is_kept(self, ranked: list[Int32]) -> cutlass.Boolean:
        best, second = [*ranked, Int32(LOWEST_KEY)][:2]
        for level in range(self.lanes.bit_length() - 1):
            theirs, their_second = (
                cute.arch.shuffle_sync_bfly(x, 1 << level) for x in (best, second)
            )
            second = cutlass.max(cutlass.min(best, theirs), cutlass.max(second, their_second))
            best = cutlass.max(best, theirs)
        score = from_ordered(best) + from_ordered(second)
        score = select(score == score, score, -math.inf)
        ahead = Int32(0)
        for group in range(self.config.groups):
            other = cute.arch.shuffle_sync(score, group * self.lanes)
            ahead += Int32((other > score) | ((other == score) & (group < self.group)))
        return ahead < self.args.kept_groups

    def _choose(self, ranked: list[Int32]) -> tuple[Int32, Int32, Int32]:
        """Lane r learns the r-th key, the lane that holds it, and its earlier equals there."""
        mine = [Int32(0)] * 3
        previous, repeats = Int32(LOWEST_KEY), Int32(0)
        previous_owner = Int32(0)
        for rank in range(self.config.topk):
            key = Int32(cute.arch.warp_redux_sync(ranked[0], "max"))
            owner, owns = first_lane(ranked[0] == key)
            repeats = select((key == previous) & (owner == previous_owner), repeats + 1, 0)
            previous, previous_owner = key, owner
            mine = [
                select(self.lane == rank, *pair)
                for pair in zip((key, owner, repeats), mine, strict=True)
            ]
            following = [*ranked[1:], Int32(LOWEST_KEY)]
            ranked = [select(owns, *pair) for pair in zip(following, ranked, strict=True)]
        return mine[0], mine[1], mine[2]

    def _find(self, key: Int32, owner: Int32, repeats: Int32) -> Int32:
        """The key's place in its lane, before sorting."""
        place, seen = Int32(0), Int32(0)
        for index in range(self.count - 1):
            seen += Int32(self.keys[owner, index] == key)
            place += Int32(seen <= repeats)
        return place

    @cute.jit
    def route(self) -> None:
        args, topk = self.args, self.config.topk
        ranked = _sorted_descending(self._make_keys())
        if const_expr(self.config.groups > 1):
            kept = self._group_is_kept(ranked)
            ranked[0] = select(
                kept, ranked[0], LOWEST_KEY
            )  # a list whose head never wins stays put
        key, owner, repeats = self._choose(ranked)
        cute.arch.sync_warp()
        place = self._find(key, owner, repeats)
        score = select(self.lane < topk, self.scores[owner, place], 0.0)
        total = reduce_lanes(score, operator.add, 1 << (topk - 1).bit_length())
        inverse = select(args.renormalize != 0, cute.arch.rcp_approx(total + 1e-20), 1.0)
        weights, ids = args.weights, args.ids
        if self.lane < topk:
            weights[self.token, self.lane] = (score * args.scaling * inverse).to(
                weights.element_type
            )
            ids[self.token, self.lane] = self._first_expert(owner) + place


class Router:
    def __init__(self, config: RoutingConfig) -> None:
        self.config = config

    def fake_arguments(self) -> tuple[Any, ...]:
        config, dense = self.config, self.config.vector > 1
        return (
            fake_tensor(DTYPES[config.logits_dtype], 2, dense_rows=dense),
            fake_tensor(DTYPES[config.bias_dtype], 1, dense_rows=dense),
            fake_tensor(DTYPES[config.out_dtype], 2),
            fake_tensor(Int32, 2),
            *(Int32(0), Float32(0), Int32(0), Int32(0)),
        )

    @cute.jit
    def __call__(
        self,
        logits: cute.Tensor,
        bias: cute.Tensor,
        weights: cute.Tensor,
        ids: cute.Tensor,
        kept_groups: Int32,
        scaling: Float32,
        renormalize: Int32,
        pdl: Int32,
        stream: cuda.CUstream,
    ) -> None:
        self.noaux_tc(
            Arguments(logits, bias, weights, ids, kept_groups, scaling, renormalize)
        ).launch(
            grid=(cute.ceil_div(logits.shape[0], WARPS), 1, 1),
            block=(32 * WARPS, 1, 1),
            use_pdl=pdl,
            stream=stream,
        )

    @cute.kernel
    def noaux_tc(self, args: Arguments) -> None:
        index = cute.arch.block_idx()[0] * WARPS + warp_index()
        token, exists = Token(self.config, args, index), index < args.logits.shape[0]
        logits, bias = token.runs()
        if exists & is_small_launch():
            logits.prefetch()
        if index == 0:
            bias.prefetch()
        wait_for_previous_kernel()
        if exists:
            token.route()
