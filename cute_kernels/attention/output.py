"""The last step: sinks, normalisation, and the stores of `out` and `lse`."""

import functools
import math
import operator

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig
from cute_kernels.attention.fragments import Fragments
from cute_kernels.attention.request import Request
from cute_kernels.attention.roles import consumer_thread, kv_head
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.softmax import OnlineSoftmax, log_sum_exp
from cute_kernels.primitives.numeric import (
    DTYPES,
    as_storage,
    clamp,
    divide,
    exp2,
    fma,
    multiply,
    narrow,
    reciprocal_or_zero,
    select,
)
from cute_kernels.primitives.tensors import is_given, read_scale
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run


class Output(TraceObject):
    def __init__(
        self, config: AttentionConfig, args: Arguments, shared: SharedMemory, state: OnlineSoftmax
    ) -> None:
        self.config = config
        self.args = args
        self.shared = shared
        self.state = state
        self.out = as_storage(args.out)

    @cute.jit
    def load_scale(self) -> None:
        """Into shared memory: the main loop has no register to spare for it."""
        args, target = self.args, self.shared.out_scale
        if consumer_thread() == 0:
            target[0] = read_scale(args.v_scale) * cute.arch.rcp_approx(read_scale(args.out_scale))

    def _narrow(self, value: Float32) -> cutlass.Numeric:
        return narrow(value, DTYPES[self.config.out_dtype], self.config.native_fp8)

    def _normalise(self, row: int, tile_row: Int32) -> tuple[Float32, Float32]:
        """The factor that turns a row's sums into its output, and its lse."""
        sink = self.shared.row_sink[tile_row]
        reference = cute.arch.fmax(self.state.reference[row], sink)
        weight = exp2(self.state.reference[row] - reference)
        total = fma(self.state.total[row], weight, exp2(sink - reference))
        factor = weight * reciprocal_or_zero(total) * self.shared.out_scale[0]
        return factor, log_sum_exp(reference, total)

    def _takes_pairs(self) -> Boolean:
        out = self.out
        start = out.iterator.toint() // (out.element_type.width // 8)
        return functools.reduce(operator.or_, out.stride[:3], start) & 1 == 0

    @cute.jit
    def write(self, request: Request) -> None:
        """An 8-bit cache leaves a thread pairs of adjacent channels."""
        if const_expr(not self.config.byte_cache):
            self._write(request, vector=1)
        elif const_expr(self.config.latent):  # whose `out` is always aligned
            self._write(request, vector=2)
        elif self._takes_pairs():
            self._write(request, vector=2)
        else:
            self._write(request, vector=1)

    @cute.jit
    def _write(self, request: Request, vector: cutlass.Constexpr) -> None:
        fragments, lse = Fragments(self.config), self.args.lse
        for row in cutlass.range_constexpr(fragments.rows):
            query = self.shared.row_query[fragments.row(row)]
            at = (
                request.index,
                request.first_query + query,
                self.shared.row_head[fragments.row(row)],
            )
            factor, row_lse = self._normalise(row, fragments.row(row))
            target = self.args.out[(*at, None)]
            width = self.config.value_width if const_expr(self.config.latent) else target.shape[0]
            for index in cutlass.range_constexpr(0, fragments.channels, vector):
                values = [
                    multiply(self.state.output[index + step, row], factor) for step in range(vector)
                ]
                limit = select(query < request.queries, Int32(width), 0)
                run = Run(target, fragments.channel(index), vector, vector, limit)
                run.store(values, self.config.native_fp8)
            if (query < request.queries) & is_given(lse) & (fragments.thread < 4):
                lse[at] = row_lse

    @cute.jit
    def clear_padding_rows(self) -> None:
        """Ragged rows that no request owns. Each KV head's blocks share them out."""
        args, out = self.args, self.out
        row_tile, _, share = cute.arch.block_idx()
        row_tiles, _, shares = cute.arch.grid_dim()
        thread = consumer_thread()
        group, total = args.settings.group, out.shape[1]
        owned = clamp(args.cu_seqlens_q[args.seq_lens.shape[0]], 0, total)
        first = owned * group + share * row_tiles + row_tile
        for row in cutlass.range(first, total * group, shares * row_tiles, unroll=1):
            query = divide(row, group)
            head = kv_head(self.config) * group + row - query * group
            for channel in cutlass.range(thread, out.shape[3], CONSUMER_THREADS, unroll=1):
                out[Int32(0), query, head, channel] = self._narrow(Float32(0.0))
            if is_given(args.lse) & (thread == 0):
                self.args.lse[Int32(0), query, head] = Float32(-math.inf)
