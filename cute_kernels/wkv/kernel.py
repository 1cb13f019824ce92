"""RWKV-7's WKV. A block takes some rows of one head of one sequence."""

from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from cute_kernels.primitives.numeric import DTYPES, clamp, divide, in_range
from cute_kernels.primitives.sync import is_small_launch, wait_for_previous_kernel
from cute_kernels.primitives.tensors import fake_tensor, is_given
from cute_kernels.wkv.chunks import LongSchedule
from cute_kernels.wkv.config import HEAD_SIZE, WkvConfig
from cute_kernels.wkv.schedules import Sequence, ShortSchedule, StepSchedule

SCHEDULES = {"step": StepSchedule, "short": ShortSchedule, "long": LongSchedule}


class Arguments(NamedTuple):
    state: cute.Tensor
    r: cute.Tensor
    w: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    a: cute.Tensor
    b: cute.Tensor
    y: cute.Tensor
    cu_seqlens: Any
    state_indices: cute.Tensor
    pdl: Int32


class Wkv:
    def __init__(self, config: WkvConfig) -> None:
        self.config = config
        self.head_blocks = HEAD_SIZE // config.block_rows

    def fake_arguments(self) -> tuple[Any, ...]:
        packed, dtype = self.config.packed, DTYPES[self.config.dtype]
        state = fake_tensor(Float32, 4, dense_rows=True, align=16)
        rows = [fake_tensor(dtype, 2 if packed else 3, dense_rows=True) for _ in range(7)]
        offsets = fake_tensor(Int32, 1) if packed else None
        return (Arguments._make([state, *rows, offsets, fake_tensor(Int32, 1), Int32(0)]),)

    @cute.jit
    def __call__(self, args: Arguments, stream: cuda.CUstream) -> None:
        # Packed rows that no sequence owns count as one more sequence, of padding.
        sequences = args.cu_seqlens.shape[0] if const_expr(self.config.packed) else args.r.shape[0]
        self.wkv(args).launch(
            grid=(sequences * args.state.shape[1] * self.head_blocks, 1, 1),
            block=(32 * self.config.warps, 1, 1),
            smem=self.config.shared_bytes,
            min_blocks_per_mp=self.config.blocks_per_sm,
            preferred_smem_carveout=100 if self.config.shared_bytes else None,
            use_pdl=args.pdl,
            stream=stream,
        )

    def _sequence(self, args: Arguments, index: Int32, head: Int32) -> Sequence:
        tensors = (args.r, args.w, args.k, args.v, args.a, args.b, args.y)
        first, length = Int32(0), args.r.shape[-2]
        if self.config.packed:
            offsets, total = args.cu_seqlens, length
            last = offsets.shape[0] - 1
            first = clamp(offsets[index], 0, total)
            stop = cutlass.select_(index == last, total, offsets[cutlass.min(index + 1, last)])
            length = clamp(Int32(stop), first, total) - first
        else:
            tensors = tuple(tensor[index, None, None] for tensor in tensors)  # type: ignore[assignment]
        *inputs, y = (cute.domain_offset((first, head * HEAD_SIZE), tensor) for tensor in tensors)
        return Sequence(inputs, y, length)

    @cute.jit
    def _slot(self, args: Arguments, index: Int32) -> Int32:
        slot, sequences = Int32(-1), args.r.shape[0]
        if const_expr(self.config.packed):
            sequences = args.cu_seqlens.shape[0] - 1
        if index < sequences:
            slot = index
            if is_given(args.state_indices):
                slot = args.state_indices[index]
        return slot

    @cute.kernel
    def wkv(self, args: Arguments) -> None:
        config, block = self.config, cute.arch.block_idx()[0]
        slots, heads, _, _ = args.state.shape
        flat_head = divide(block, self.head_blocks)
        index = divide(flat_head, heads)
        head = flat_head - index * heads
        first_row = (block - flat_head * self.head_blocks) * config.block_rows
        schedule = SCHEDULES[config.kernel](config, first_row)
        if const_expr(not config.packed):
            if ~is_given(args.state_indices) & is_small_launch():
                schedule.prefetch(args.state[index, head, None, None])
        wait_for_previous_kernel()

        sequence, slot = self._sequence(args, index, head), self._slot(args, index)
        thread = cute.arch.thread_idx()[0]
        if in_range(slot, slots) & (sequence.length > 0):
            schedule.run(args.state[slot, head, None, None], sequence)
        elif thread < config.block_rows:
            for token in cutlass.range(sequence.length, unroll=1):
                sequence.report(token, first_row + thread, Float32(0.0))
