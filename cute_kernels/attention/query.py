"""A block's query rows: which they are, and their way into shared memory."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig
from cute_kernels.attention.request import Request
from cute_kernels.attention.roles import consumer_thread, kv_head, row_tile, sync_consumers
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import FP8, LOG2_E, clamp, divide, widen_to_fp16
from cute_kernels.primitives.tensors import is_given, vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_lanes

_ROW_THREADS = 16
_VECTOR = 4
_ROWS_AT_ONCE = CONSUMER_THREADS // _ROW_THREADS


class QueryRows(TraceObject):
    """Rows count the heads of a KV head first, then a request's drafts or beams."""

    def __init__(self, config: AttentionConfig, args: Arguments, shared: SharedMemory) -> None:
        self.config = config
        self.args = args
        self.shared = shared
        self.thread = consumer_thread()
        self.vectors = config.key_width // (_ROW_THREADS * _VECTOR)

    @cute.jit
    def number(self) -> None:
        first_row = row_tile(self.config) * self.config.rows
        first_head = kv_head(self.config) * self.args.settings.group
        if self.thread < self.config.rows:
            group, row = self.args.settings.group, first_row + self.thread
            query = divide(row, group)
            self.shared.row_query[self.thread] = query
            self.shared.row_head[self.thread] = first_head + row - query * group

    @cute.jit
    def load_sinks(self) -> None:
        if self.thread < self.config.rows:
            sink = Float32(-math.inf)
            if is_given(self.args.sinks):
                sink = self.args.sinks[self.shared.row_head[self.thread]] * LOG2_E
            self.shared.row_sink[self.thread] = sink

    def _rows(self) -> list[Int32]:
        return [(self.thread >> 4) + step for step in range(0, self.config.rows, _ROWS_AT_ONCE)]

    def stage(self, request: Request) -> None:
        loaded = [self._load(request, row) for row in self._rows()]
        for row, values in zip(self._rows(), loaded, strict=True):
            self._store(row, values)

    def convert_in_place(self) -> None:
        """For rows that are in shared memory already, in their own type and order."""
        if not self.config.byte_cache:
            return
        sync_consumers(self.config)
        source = self.shared.operand("q", self.config.key_width, self.args.q.element_type)
        for row in self._rows():
            words = self._make_words()
            for vector in range(self.vectors):
                self._read(source, (row, self._channel(vector)), words[None, vector])
            cute.arch.sync_warp()  # a row's threads are in one warp
            self._store(row, words)

    def _make_words(self) -> cute.Tensor:
        return cute.make_rmem_tensor((self.args.q.element_type.width // 8, self.vectors), Uint32)

    @staticmethod
    def _read(source: cute.Tensor, coordinate: Any, words: cute.Tensor) -> None:
        cute.autovec_copy(cute.recast_tensor(vector_at(source, coordinate, _VECTOR), Uint32), words)

    def _channel(self, vector: int) -> Int32:
        return ((self.thread & (_ROW_THREADS - 1)) + vector * _ROW_THREADS) * _VECTOR

    @cute.jit
    def _load(self, request: Request, row: Int32) -> cute.Tensor:
        """This thread's channels of a row. Padding rows and channels are zero.

        They cross the branches as words: narrower values would each take a register.
        """
        q, query = self.args.q, self.shared.row_query[row]
        words = self._make_words()
        words.fill(0)
        width = self.config.key_width if const_expr(self.config.latent) else q.shape[3]
        if query < request.queries:
            head = q[request.index, request.first_query + query, self.shared.row_head[row], None]
            for vector in cutlass.range_constexpr(self.vectors):
                if self._channel(vector) < width:
                    self._read(head, self._channel(vector), words[None, vector])
        return words

    def _as_operand(self, row: Int32, words: cute.Tensor) -> cute.Tensor:
        """Words of the MMA's type, exactly."""
        operand = self.shared.q.element_type
        if self.args.q.element_type is operand:
            return words
        halves = cute.make_rmem_tensor((2, self.vectors), Uint32)
        if self.config.scales_rows:
            wide = cute.recast_tensor(words, self.args.q.element_type).load().to(Float32)
            factor, inverse = _fit_to_fp16(wide)
            self._store_scale(row, inverse)
            cute.recast_tensor(halves, operand).store((wide * factor).to(operand))
        else:
            for vector in range(self.vectors):
                pair = widen_to_fp16(words[0, vector], FP8, self.config.native_fp8)
                halves[0, vector], halves[1, vector] = pair
        return halves

    def _store(self, row: Int32, values: cute.Tensor) -> None:
        words = self._as_operand(row, values)
        target, per_vector = cute.recast_tensor(self.shared.q, Uint32), words.shape[0]
        # Widening hands a thread four adjacent channels of K where the MMA expects two pairs that
        # lie eight apart. A dot product does not mind the order, so Q takes the same one.
        widened = self.config.byte_cache and not self.config.fp8_scores
        order = cute.make_layout(
            (2, 4, self.config.key_width // 16), stride=(4, 1, 8) if widened else (1, 2, 8)
        )
        for vector in range(self.vectors):
            for word in range(per_vector):
                column = divide(self._channel(vector), _VECTOR) * per_vector + word
                target[row, order(column)] = words[word, vector]

    @cute.jit
    def _store_scale(self, row: Int32, scale: Float32) -> None:
        if self.thread & (_ROW_THREADS - 1) == 0:
            self.shared.row_scale[row] = scale


def _fit_to_fp16(values: Any) -> tuple[Float32, Float32]:
    """The power of two that puts a row's largest value in [2^14, 2^15), and its inverse."""
    largest = cute.math.abs(values).reduce(cute.ReductionOp.MAX, 0.0, 0)
    largest = reduce_lanes(Float32(largest), cute.arch.fmax, lanes=_ROW_THREADS)
    exponent = clamp(largest.bitcast(Int32) >> 23, 64, 254) - 127 - 14
    return ((127 - exponent) << 23).bitcast(Float32), ((127 + exponent) << 23).bitcast(Float32)
