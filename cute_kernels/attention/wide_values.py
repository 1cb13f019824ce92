"""The wide MLA kernel's second stage: the product of the softmax weights and V."""

import itertools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.fragments import (
    CHUNK_COLUMNS,
    MMA_M,
    Fragments,
    WideFragments,
    m_block,
    make_accumulator,
    make_wide_accumulator,
)
from cute_kernels.attention.operands import K_SPAN, CacheOperands, as_operand, load_operand_a
from cute_kernels.attention.schedule import Schedule, Segment
from cute_kernels.attention.shared import FACTOR, NORMALISER, SharedMemory
from cute_kernels.attention.softmax import rescale
from cute_kernels.attention.wide_output import WideRow
from cute_kernels.primitives.numeric import FP8, fma
from cute_kernels.primitives.sync import Ring
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Stored, copy_if
from cute_kernels.primitives.warp import transpose_quad
from cute_kernels.primitives.wgmma import Wgmma


class Accumulator(TraceObject):
    """One warpgroup's half of the channels. Its output is indexed as (channel, row)."""

    fragments_type: Any

    def __init__(
        self,
        config: AttentionConfig,
        args: Arguments,
        shared: SharedMemory,
        ring: Ring,
        half: Int32,
    ) -> None:
        self.config, self.args, self.shared, self.ring = config, args, shared, ring
        self.half, self.width = half, config.value_width // 2
        self.fragments = self.fragments_type(config)

    def make_output(self) -> cute.Tensor:
        raise NotImplementedError

    def add_tile(self, slot: Int32, output: cute.Tensor) -> None:
        raise NotImplementedError

    def store_row(
        self, fragments: Any, values: list[Float32], target: cute.Tensor, wanted: Boolean
    ) -> None:
        raise NotImplementedError

    def from_scorer(self, slot: Int32, what: int) -> list[Float32]:
        rows = range(self.fragments.rows)
        return [self.shared.exchange[self.fragments.row(row), what, slot] for row in rows]

    @cute.jit
    def run(self, schedule: Schedule) -> None:
        while schedule.has_work():
            segment = schedule.next_segment()
            output = self.make_output()
            output.fill(0.0)
            for remaining in cutlass.range(segment.stop_tile - segment.first_tile, 0, -1, unroll=1):
                slot = self.ring.next_full()
                self.add_tile(slot, output)
                if remaining == 1:
                    rescale(output, self.from_scorer(slot, NORMALISER))
                self.ring.release(slot)
            self._write(segment, output)

    def _write(self, segment: Segment, output: cute.Tensor) -> None:
        fragments = self.fragments_type(self.config)
        for row in range(fragments.rows):
            target = WideRow.in_tile(self.args, self.shared, fragments.row(row))
            values = [output[index, row] for index in range(cute.size(output, mode=[0]))]
            self.store_row(fragments, values, target.destination(segment), target.is_real)


class HalfAccumulator(Accumulator):
    """P V, with the query rows along M."""

    fragments_type = WideFragments

    def make_output(self) -> cute.Tensor:
        return make_wide_accumulator(self.width)

    def add_tile(self, slot: Int32, output: cute.Tensor) -> None:
        shared, dtype = self.shared, self.shared.q.element_type
        rescale(output, self.from_scorer(slot, FACTOR))
        stored = load_operand_a(shared.weights(slot, dtype), self.fragments.thread, transpose=False)
        weights, tile = as_operand(stored, dtype), shared.tile(slot, dtype, transposed=True)
        warpgroup.fence()
        # Two MMAs: ptxas refuses one of the full width in a kernel launched with 128 registers.
        size = cute.size(output) // 2
        for part in range(2):
            at = (2 * self.half + part, 0)
            values = cute.local_tile(tile, (self.width // 2, self.config.tile_tokens), at)
            mma = Wgmma(values, b_major=OperandMajorMode.MN)
            registers = cute.make_tensor(output.iterator + part * size, size)
            for step in range(weights.shape[2]):
                mma.issue(registers, weights[None, None, step], step, accumulate=True)
        warpgroup.commit_group()
        warpgroup.wait_group(0)

    def store_row(
        self, fragments: Any, values: list[Float32], target: cute.Tensor, wanted: Boolean
    ) -> None:
        """A quad's part of a chunk is half a sector, which is slow to write, so lanes trade up."""
        for first in range(0, len(values), CHUNK_COLUMNS):
            four_pairs = values[first : first + CHUNK_COLUMNS]
            mine = Stored.rounded(four_pairs, target.element_type, CHUNK_COLUMNS).words
            transpose_quad(mine)
            channel = self.half * self.width + 4 * first + CHUNK_COLUMNS * fragments.quad_lane
            memory = cute.recast_tensor(vector_at(target, channel, CHUNK_COLUMNS), Uint32)
            copy_if(wanted, mine[None, 0], memory)


class Fp8Accumulator(Accumulator):
    """Vᵀ Pᵀ: an FP8 wgmma cannot transpose V, so V is its A operand and comes through registers."""

    fragments_type = Fragments

    def make_output(self) -> cute.Tensor:
        return make_accumulator(self.width, self.config.rows)

    def _load_values(self, operands: CacheOperands, slot: Int32, block: int) -> list[cute.Tensor]:
        spans, first = self.config.tile_tokens // K_SPAN, self.half * (self.width // MMA_M)
        return [operands.fp8_values(slot, span, first + block) for span in range(spans)]

    def add_tile(self, slot: Int32, output: cute.Tensor) -> None:
        """The sums go through a fresh accumulator: a long chain would truncate small weights."""
        config, blocks = self.config, self.width // MMA_M
        operands = CacheOperands(config, self.shared, self.fragments.thread)
        mma = Wgmma(self.shared.weights(slot, FP8))
        sums = make_accumulator(MMA_M, config.rows)
        # Never true. ptxas cannot know, and so keeps the sums in one place rather than spilling.
        never = slot < 0
        values = self._load_values(operands, slot, 0)
        for block in range(blocks):
            warpgroup.fence()
            for span, words in enumerate(values):
                adds = span > 0 or (block > 0 and never)
                mma.issue(sums, as_operand(words, FP8)[None, None, 0], span, adds)
            warpgroup.commit_group()
            if block + 1 < blocks:
                values = self._load_values(operands, slot, block + 1)
            warpgroup.wait_group(0)
            target, factors = m_block(output, block), self.from_scorer(slot, FACTOR)
            for row, channel in itertools.product(range(len(factors)), range(2)):
                target[channel, row] = fma(target[channel, row], factors[row], sums[channel, row])

    def store_row(
        self, fragments: Any, values: list[Float32], target: cute.Tensor, wanted: Boolean
    ) -> None:
        first = vector_at(target, self.half * self.width + fragments.channel(0), 2)
        layout = cute.make_layout((1, len(values) // 2), stride=(1, MMA_M // 2))
        memory = cute.make_tensor(cute.recast_ptr(first.iterator, dtype=Uint32), layout)
        copy_if(wanted, Stored.rounded(values, target.element_type, 2).words, memory)
