"""Hints that bring a request's small inputs near before they are needed.

While tiles stream in, even a hit in the L2 takes a microsecond: as long as a short request's tiles.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, SECTOR_CHANNELS, AttentionConfig
from cute_kernels.attention.paging import likely_request
from cute_kernels.attention.request import Request, read_request
from cute_kernels.attention.roles import consumer_thread, kv_head
from cute_kernels.attention.rope import rope_position
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import divide, in_range
from cute_kernels.primitives.sync import prefetch_if, prefetch_to_l1
from cute_kernels.primitives.tensors import is_given
from cute_kernels.primitives.tracing import TraceObject

_LINE_CHANNELS, _SECTOR_PAIRS = 64, 4


class Lookahead(TraceObject):
    def __init__(self, config: AttentionConfig, args: Arguments, shared: SharedMemory) -> None:
        self.config, self.args, self.shared = config, args, shared
        self.thread = consumer_thread()

    def _fetch(self, exists: Boolean, tensor: cute.Tensor, at: Any, turn: Any = None) -> None:
        """Into the L2, or with a `turn` into the L1. A thread may take each turn once."""
        pointer = tensor.iterator + cute.crd2idx(at, tensor.layout)
        if turn is None:
            prefetch_if(exists, pointer)
        else:
            prefetch_to_l1(
                exists, pointer, self.shared.discard + turn * CONSUMER_THREADS + self.thread
            )

    @cute.jit
    def _queries(self, index: Int32, first: Int32, stop: Int32, near: cutlass.Constexpr) -> None:
        """This block's rows, and the new K and V. The L1 fetches sectors, and the L2 lines."""
        config, q = self.config, self.args.q
        step = SECTOR_CHANNELS if const_expr(near) else _LINE_CHANNELS
        row, column = self.thread & (config.rows - 1), divide(self.thread, config.rows)
        query, head = first + self.shared.row_query[row], self.shared.row_head[row]
        at_once = CONSUMER_THREADS // config.rows
        for turn in cutlass.range(-(-config.key_width // (step * at_once)), unroll=1):
            channel = (turn * at_once + column) * step
            exists = (query < stop) & (channel < q.shape[3])
            self._fetch(
                exists, q, (index, query, head, channel), turn if const_expr(near) else None
            )
        if const_expr(config.mode == "append"):
            part, channel = self.thread & 1, (self.thread >> 1) * step
            head = self.args.k_cache.shape[2] * (self.args.settings.group + part) + kv_head(config)
            last = config.lookahead_turns - 1 if const_expr(near) else None
            self._fetch(channel < q.shape[3], q, (index, 0, head, channel), last)

    def _new_token(self, request: Request) -> None:
        """Its page and its angles, in the turn of which K and V take the first warp."""
        args, turn = self.args, self.config.lookahead_turns - 1
        column = (request.length - 1) >> args.settings.page_shift
        has_page = (self.thread == 32) & (column >= 0)
        self._fetch(has_page, args.page_table, (request.index, column), turn)
        pair = ((self.thread - 64) >> 1) * _SECTOR_PAIRS
        exists = is_given(args.rope) & in_range(pair, args.rope.shape[1])
        self._fetch(exists, args.rope, (rope_position(args, request), pair, self.thread & 1), turn)

    def for_first_request(self) -> None:
        """A guess, before the PDL wait."""
        if self.config.mode != "ragged":
            index = likely_request(self.args)
            self._queries(index, Int32(0), self.args.settings.queries, near=False)

    @cute.jit
    def for_next_request(self, current: Request, has_more_work: Boolean) -> None:
        config, index = self.config, current.index + 1
        if has_more_work & (index < self.args.seq_lens.shape[0]):
            request = read_request(config, self.args, index)
            stop = request.first_query + request.queries
            self._queries(index, request.first_query, stop, near=config.lookahead_turns > 0)
            if const_expr(config.mode != "beams"):
                self._fetch(self.thread == 0, self.args.page_table, (index, 0))
            if const_expr(config.mode == "append"):
                self._new_token(request)

    def wait(self) -> None:
        """For the copies that fill the L1, so that none outlives the block."""
        if self.config.lookahead_turns > 0:
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)
