"""The "long" schedule: sixteen tokens at a time, as matrix products.

With g[t] the product of a chunk's decays up to t, let A[t] = a[t] g[t - 1], R[t] = r[t] g[t],
B[t] = b[t] / g[t] and K[t] = k[t] / g[t]. V, Y and U have a column for each token, U's being the
state times a. For the state S at the chunk's start:

    U = (S Aᵀ + V below(A Kᵀ)ᵀ) (I - below(A Bᵀ))⁻ᵀ
    Y = S Rᵀ + V lower(R Kᵀ)ᵀ + U lower(R Bᵀ)ᵀ
    S = (S + U B + V K) g[last]

`lower` keeps a matrix's lower triangle, and `below` leaves out the diagonal too. A decay exceeds
0.54, so 1 / g stays under 17,000. One warpgroup prepares all that does not depend on S, a chunk
ahead of the other, which holds S.
"""

import itertools

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.primitives.numeric import LOG2_E, divide, exp2, fma, select
from cute_kernels.primitives.sync import Ring, arrive
from cute_kernels.primitives.tensors import aligned, vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run, Stored, copy_if
from cute_kernels.primitives.warp import fresh_thread_index, inclusive_sum, warp_index
from cute_kernels.wkv import products
from cute_kernels.wkv.config import (
    CHUNK,
    CHUNK_FLOATS,
    CHUNK_REGIONS,
    CHUNK_SLOTS,
    HEAD_SIZE,
    WkvConfig,
)
from cute_kernels.wkv.decay import EXPM1_RANGE, expm1, log_decay
from cute_kernels.wkv.products import TILE, WARP_ROWS, add_product, column_block, transposed
from cute_kernels.wkv.schedules import Schedule, Sequence, W

_PREPARERS = 4  # warps
_CHANNELS = 8  # that one thread prepares, of one token


def _shared(offset: Int32 | int) -> cute.Pointer:
    return aligned(cute.arch.get_dyn_smem(Float32, alignment=16) + offset, 16)


def _ring() -> Ring:
    return Ring(cute.recast_ptr(_shared(CHUNK_SLOTS * CHUNK_FLOATS), dtype=Int64), CHUNK_SLOTS)


def _region(slot: Int32, name: str) -> cute.Tensor:
    sizes = (rows * stride for rows, _, stride in CHUNK_REGIONS.values())
    starts = dict(zip(CHUNK_REGIONS, itertools.accumulate(sizes, initial=0), strict=False))
    rows, columns, stride = CHUNK_REGIONS[name]
    layout = cute.make_layout((rows, columns), stride=(stride, 1))
    return cute.make_tensor(_shared(slot * CHUNK_FLOATS + starts[name]), layout)


def _square(matrix: cute.Tensor, down: Int32 | int, across: Int32 | int) -> cute.Tensor:
    return cute.local_tile(matrix, (CHUNK, CHUNK), (down, across))


def _keep_lower(matrix: cute.Tensor, diagonal: Int32) -> None:
    for (pair, row, column), element in itertools.product(products.pairs(matrix), range(2)):
        pair[element] = select(column + element < row + diagonal, pair[element], 0.0)


class Preparer(TraceObject):
    def __init__(self, sequence: Sequence, warp: Int32) -> None:
        self.sequence, self.warp, self.lane = sequence, warp, fresh_thread_index() & 31
        self.token = self.lane & (CHUNK - 1)
        self.channel = divide(32 * warp + self.lane, CHUNK) * _CHANNELS

    def load(self, first: Int32) -> list[Stored]:
        token = cutlass.min(first + self.token, self.sequence.length - 1)
        rows = [x[token, None] for x in self.sequence.inputs]
        return [Run(row, self.channel, _CHANNELS, _CHANNELS).load() for row in rows]

    def _take(self, loaded: list[Stored], first: Int32) -> list[list[Float32]]:
        """With w as the decay's log. Past the end all are zero, which makes a step do nothing."""
        exists, taken = first + self.token < self.sequence.length, []
        for index, stored in enumerate(loaded):
            if index == W:
                taken.append([select(exists, log_decay(w), 0.0) for w in stored.widened()])
            else:
                for word in range(cute.size(stored.words)):
                    stored.words[word] = select(exists, stored.words[word], 0)
                taken.append(stored.widened())
        return taken

    def _reload(self, loaded: list[Stored], first: Int32) -> None:
        for held, new in zip(loaded, self.load(first), strict=True):
            held.overwrite(new)

    def _store_scaled(self, slot: Int32, inputs: list[list[Float32]]) -> None:
        r, logs, k, v, a, b = inputs
        totals = [inclusive_sum(x, lanes=CHUNK) for x in logs]
        before = [exp2((total - x) * LOG2_E) for total, x in zip(totals, logs, strict=True)]
        after, inverse = ([exp2(x * sign) for x in totals] for sign in (LOG2_E, -LOG2_E))
        for name, half, values, factors in (
            ("readers", 0, a, before),
            ("readers", 1, r, after),
            ("writers", 0, b, inverse),
            ("writers", 1, k, inverse),
            ("values", 0, v, [1.0] * _CHANNELS),
        ):
            row = _region(slot, name)[half * CHUNK + self.token, None]
            scaled = [value * factor for value, factor in zip(values, factors, strict=True)]
            Run(row, self.channel, _CHANNELS, 4).store(scaled)
        last_only = select(self.token == CHUNK - 1, Int32(HEAD_SIZE), 0)
        Run(_region(slot, "decay")[0, None], self.channel, _CHANNELS, 4, last_only).store(totals)

    @cute.jit
    def _store_overlaps(self, slot: Int32) -> None:
        """Each warp makes one of A Bᵀ, A Kᵀ, R Bᵀ and R Kᵀ."""
        reader, writer = self.warp >> 1, self.warp & 1
        result, other = products.zeros(CHUNK), products.zeros(CHUNK)  # two chains hide latency
        # Unrolled, all its loads would be hoisted, and spill.
        for across in cutlass.range(0, HEAD_SIZE // CHUNK, 2, unroll=1):
            for chain in cutlass.range_constexpr(2):
                a = products.load(_square(_region(slot, "readers"), reader, across + chain))
                b = _square(_region(slot, "writers"), writer, across + chain)
                add_product((result, other)[chain], a, b)
        result.store(result.load() + other.load())
        _keep_lower(result, diagonal=reader)
        products.store(result, _square(_region(slot, "overlaps"), reader, writer))

    def _invert(self, slot: Int32) -> None:
        """N becomes (I - N)⁻¹ by forward substitution, with a lane for each column."""
        matrix, column = _square(_region(slot, "overlaps"), 0, 0), []  # type: ignore[var-annotated]
        cute.arch.sync_warp()
        for row in range(CHUNK):
            known = [vector_at(matrix, (row, j), 4).load() for j in range(0, row, 4)]
            total = select(self.token == row, Float32(1.0), 0.0)
            for j in range(row):
                total = fma(known[j // 4][j % 4], column[j], total)
            column.append(total)
        cute.arch.sync_warp()
        # Both halves of the warp hold every column, and each stores half of the rows.
        odd = self.lane >= CHUNK
        for row in range(0, CHUNK, 2):
            matrix[row + Int32(odd), self.token] = select(odd, column[row + 1], column[row])

    def _exponentiate_decay(self, slot: Int32) -> None:
        """Near 1 it must be rounded right, since its errors add up over a long sequence."""
        decay, channel = _region(slot, "decay"), (self.warp >> 1) * 32 + self.lane
        x = decay[0, channel]
        decay[0, channel] = select(x > -EXPM1_RANGE, 1.0 + expm1(x), exp2(x * LOG2_E))

    @cute.jit
    def prepare(self, slot: Int32, loaded: list[Stored], first: Int32) -> None:
        """Fill the slot from `loaded`, which then takes the next chunk."""
        self._store_scaled(slot, self._take(loaded, first))
        loads_early = loaded[0].dtype.width == 16  # fp32 would crowd out the MMAs' registers
        if cutlass.const_expr(loads_early):
            self._reload(loaded, first + CHUNK)
        cute.arch.barrier(barrier_id=1, number_of_threads=32 * _PREPARERS)
        self._store_overlaps(slot)
        if cutlass.const_expr(not loads_early):
            self._reload(loaded, first + CHUNK)
        if self.warp == 0:
            self._invert(slot)
        elif self.warp & 1 == 1:
            self._exponentiate_decay(slot)


class StateHolder(TraceObject):
    """Rows of the state never mix, so each warp advances its own sixteen."""

    def __init__(self, sequence: Sequence, warp: Int32) -> None:
        self.sequence, self.ring, self.warp = sequence, _ring(), warp
        self.exact_values = sequence.y.element_type.width == 16

    def _advance(self, state: cute.Tensor, first: Int32) -> None:
        slot = self.ring.next_full()
        overlaps, writers = _region(slot, "overlaps"), transposed(_region(slot, "writers"))
        reads = products.zeros(2 * CHUNK)
        add_product(reads, state, _region(slot, "readers"))
        values = products.load(_square(transposed(_region(slot, "values")), self.warp, 0))
        with_keys = cute.local_tile(overlaps, (2 * CHUNK, CHUNK), (0, 1))
        add_product(reads, values, with_keys, self.exact_values, lower_b=True)
        mixed, y = products.zeros(CHUNK), column_block(reads, CHUNK, 1)
        add_product(mixed, column_block(reads, CHUNK, 0), _square(overlaps, 0, 0), lower_b=True)
        add_product(y, mixed, _square(overlaps, 1, 0), lower_b=True)
        self._report(y, first)
        cute.arch.sync_warp()  # keeps ptxas from hoisting the loads below, and spilling

        width = HEAD_SIZE // 2
        for index in range(2):
            # A fresh accumulator: the tensor cores truncate, which would erode the state.
            added, part = products.zeros(width), column_block(state, width, index)
            b, k = (cute.local_tile(writers, (width, CHUNK), (index, half)) for half in range(2))
            add_product(added, values, k, self.exact_values)
            add_product(added, mixed, b)
            start = _region(slot, "decay").iterator + index * width
            decay = cute.make_tensor(start, cute.make_layout((WARP_ROWS, width), stride=(0, 1)))
            part.store((part.load() + added.load()) * products.load(decay).load())
        self.ring.release(slot)

    def _report(self, y: cute.Tensor, first: Int32) -> None:
        _, row, column = next(products.pairs(y))
        target = cute.domain_offset((first + column, self.warp * WARP_ROWS + row), self.sequence.y)
        left = self.sequence.length - first - column
        for element, across in itertools.product(range(2), range(CHUNK // TILE)):
            token, values = element + TILE * across, y[element, None, across].load()
            narrow = cute.make_rmem_tensor(2, target.element_type)
            narrow.store(values.to(target.element_type))
            rows = cute.make_tensor(target[token, None].iterator, cute.make_layout(2, stride=TILE))
            copy_if(token < left, narrow, rows)

    @cute.jit
    def run(self, head: cute.Tensor) -> None:
        rows = cute.make_tensor(
            cute.domain_offset((self.warp * WARP_ROWS, 0), head).iterator,
            cute.make_layout((WARP_ROWS, HEAD_SIZE), stride=head.stride),
        )
        state = products.load(rows)
        for first in cutlass.range(0, self.sequence.length, CHUNK, unroll=1):
            self._advance(state, first)
        products.store(state, rows)


class LongSchedule(Schedule):
    """Warp w runs on the SM's scheduler w % 4.

    A block with a whole head puts a warp of each role on every scheduler. One with half a head
    gives its two state holders a scheduler each, and the preparers the other two.
    """

    def __init__(self, config: WkvConfig, first_row: Int32) -> None:
        self.holders, self.first_row = config.block_rows // WARP_ROWS, first_row
        self._init_barriers()

    @cute.jit
    def _init_barriers(self) -> None:
        if cute.arch.thread_idx()[0] == 0:
            _ring().init_barriers(32 * _PREPARERS, self.holders)
        cute.arch.sync_threads()

    @cute.jit
    def run(self, state: cute.Tensor, sequence: Sequence) -> None:
        warp, holders = warp_index(), self.holders
        if warp < holders:
            StateHolder(sequence, divide(self.first_row, WARP_ROWS) + warp).run(state)
        elif warp & holders != 0:
            number = (warp & (holders - 1)) + divide(warp, 2 * holders) * holders
            ring, loaded = _ring(), Preparer(sequence, number).load(Int32(0))
            for first in cutlass.range(0, sequence.length, CHUNK, unroll=1):
                slot = ring.next_empty()
                Preparer(sequence, number).prepare(slot, loaded, first)
                arrive(ring.full(slot))
