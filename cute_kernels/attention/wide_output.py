"""Where the wide MLA kernel's results go: to `out` and `lse`, or to a partial in the workspace."""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.schedule import Segment
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.softmax import log_sum_exp
from cute_kernels.primitives.numeric import select
from cute_kernels.primitives.tensors import aligned, is_given
from cute_kernels.primitives.tracing import TraceObject


class WideRow(TraceObject):
    """One of a request's query rows. A slot holds every row's statistics, then every row's mean."""

    def __init__(self, config: AttentionConfig, args: Arguments, query: Int32, head: Int32) -> None:
        self.config, self.args, self.head = config, args, head
        self.query = query if config.mode == "drafts" else Int32(0)
        self.is_real = query < args.settings.queries

    @classmethod
    def in_tile(cls, args: Arguments, shared: SharedMemory, row: Int32) -> "WideRow":
        return cls(shared.config, args, shared.row_query[row], shared.row_head[row])

    def _in_slot(self, slot: Int32, offset: Int32) -> cute.Pointer:
        slot_bytes = self.args.settings.row_tiles * self.config.partial_bytes
        return self.args.partials + (Int64(slot) * Int64(slot_bytes) + offset)

    def statistics(self, slot: Int32) -> cute.Tensor:
        """A piece's (reference, total)."""
        row = self.query * self.args.settings.group + self.head
        start = aligned(self._in_slot(slot, 8 * row), 8)
        return cute.make_tensor(cute.recast_ptr(start, dtype=Float32), 2)

    def _means(self, slot: Int32) -> cute.Tensor:
        """A piece's normalised outputs, as (query, head, channel)."""
        out, group = self.args.out, self.args.settings.group
        rows, width = self.args.settings.row_tiles * self.config.rows, self.config.value_width
        start = cute.recast_ptr(aligned(self._in_slot(slot, 8 * rows), 16), dtype=out.element_type)
        strides = (Int64(group * width), Int64(width), 1)
        return cute.make_tensor(start, cute.make_layout(out.shape[1:], stride=strides))

    def mean(self, slot: Int32) -> cute.Tensor:
        return self._means(slot)[self.query, self.head, None]

    def out(self, request: Int32) -> cute.Tensor:
        return self.args.out[request, self.query, self.head, None]

    def destination(self, segment: Segment) -> cute.Tensor:
        """`out`, or `mean` where the request was cut."""
        pieces, out = segment.pieces, self.args.out[segment.request.index, None, None, None]
        means, is_cut = self._means(pieces.slot(pieces.mine)), pieces.total > 1
        address = select(is_cut, means.iterator.toint(), out.iterator.toint())
        strides = [select(is_cut, Int64(means.stride[axis]), out.stride[axis]) for axis in range(2)]
        start = cute.make_ptr(out.element_type, address, out.memspace)
        rows = cute.make_tensor(start, cute.make_layout(out.shape, stride=(*strides, 1)))
        return rows[self.query, self.head, None]

    @cute.jit
    def write_lse(self, request: Int32, reference: Float32, total: Float32) -> None:
        lse = self.args.lse
        if self.is_real & is_given(lse):
            lse[request, self.query, self.head] = log_sum_exp(reference, total)

    @cute.jit
    def write_statistics(self, segment: Segment, reference: Float32, total: Float32) -> None:
        pieces = segment.pieces
        if pieces.total == 1:
            self.write_lse(segment.request.index, reference, total)
        elif self.is_real:
            target = self.statistics(pieces.slot(pieces.mine))
            target[0], target[1] = reference, total
