"""The three ways in which a sequence's inputs reach its state."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.primitives.numeric import divide, select
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run, Stored
from cute_kernels.wkv.config import HEAD_SIZE, WkvConfig
from cute_kernels.wkv.state import VECTOR, StateTile, Step, shrink

W, V = 1, 3  # their places among the six inputs
_STAGED_VECTOR = 8


class Sequence(NamedTuple):
    """One head of one sequence. Tensors are (token, channel)."""

    inputs: tuple[cute.Tensor, ...]
    y: cute.Tensor
    length: Int32


class Schedule(TraceObject):
    def __init__(self, config: WkvConfig, tile: StateTile, sequence: Sequence) -> None:
        self.config, self.tile, self.sequence = config, tile, sequence

    def run(self) -> None:
        """The sequence is not empty."""
        raise NotImplementedError

    @cute.jit
    def _advance(self, token: Int32, step: Step) -> None:
        y, value = self.sequence.y, self.tile.advance(step)
        if self.tile.reports & (token < self.sequence.length):
            y[token, self.tile.reported_row] = value.to(y.element_type)


class StepSchedule(Schedule):
    """Each thread reads the inputs that it needs straight from global memory."""

    def _load(self, token: Int32) -> list[list[Stored]]:
        rows = self.config.thread_rows
        return [
            [Run(x[token, None], self.tile.first_row, rows, rows).load()]
            if index == V
            else [
                Run(x[token, None], column, VECTOR, VECTOR).load() for column in self.tile.columns
            ]
            for index, x in enumerate(self.sequence.inputs)
        ]

    @staticmethod
    def _as_step(loaded: list[list[Stored]]) -> Step:
        values = [[value for stored in parts for value in stored.widened()] for parts in loaded]
        values[W] = [shrink(w) for w in values[W]]
        return Step(*values)

    @cute.jit
    def run(self) -> None:
        for token in cutlass.range(self.sequence.length, unroll=1):
            self._advance(token, self._as_step(self._load(token)))


def _overwrite(targets: list[Stored], sources: list[Stored]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.words.store(source.words.load())


class ShortSchedule(StepSchedule):
    """The same, with the next token's inputs on their way while this one's are used."""

    def _take(self, loaded: list[list[Stored]], following: Int32) -> Step:
        step = self._as_step(loaded)
        for held, new in zip(loaded, self._load(following), strict=True):
            _overwrite(held, new)
        return step

    @cute.jit
    def run(self) -> None:
        loaded, last = self._load(Int32(0)), self.sequence.length - 1
        for token in cutlass.range(self.sequence.length, unroll=1):
            self._advance(token, self._take(loaded, cutlass.min(token + 1, last)))


class LongSchedule(Schedule):
    """The block converts a chunk of tokens once, into shared memory, while the next one loads."""

    def __init__(self, config: WkvConfig, tile: StateTile, sequence: Sequence) -> None:
        super().__init__(config, tile, sequence)
        thread, token_threads = cute.arch.thread_idx()[0], HEAD_SIZE // _STAGED_VECTOR
        self.chunk = 32 * config.warps // token_threads
        self.own_token = divide(thread, token_threads)
        self.own_channel = (thread & (token_threads - 1)) * _STAGED_VECTOR
        layout = cute.make_layout((HEAD_SIZE, len(sequence.inputs), self.chunk, 2))
        self.staged = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(layout), 16), layout)

    def _load(self, first: Int32) -> list[Stored]:
        token = cutlass.min(first + self.own_token, self.sequence.length - 1)
        size = _STAGED_VECTOR
        return [
            Run(x[token, None], self.own_channel, size, size).load() for x in self.sequence.inputs
        ]

    def _stage(self, loaded: list[Stored], first: Int32, buffer: Int32) -> None:
        """Past the sequence's end every input is zero, which makes a step change nothing."""
        exists = first + self.own_token < self.sequence.length
        for index, stored in enumerate(loaded):
            if index == W:
                values = [select(exists, shrink(w), 0.0) for w in stored.widened()]
            else:
                for word in range(cute.size(stored.words)):
                    stored.words[word] = select(exists, stored.words[word], 0)
                values = stored.widened()
            target = self.staged[None, index, self.own_token, buffer]
            Run(target, self.own_channel, _STAGED_VECTOR, VECTOR).store(values)
        _overwrite(loaded, self._load(first + self.chunk))

    def _read(self, token: Int32, buffer: Int32) -> Step:
        def read(index: int, start: Int32, length: int) -> list[Float32]:
            values = vector_at(self.staged, (start, index, token, buffer), length).load()
            return [values[i] for i in range(length)]

        return Step._make(
            read(index, self.tile.first_row, self.config.thread_rows)
            if index == V
            else [value for column in self.tile.columns for value in read(index, column, VECTOR)]
            for index in range(len(Step._fields))
        )

    @cute.jit
    def run(self) -> None:
        length, unroll = self.sequence.length, self.config.unroll
        loaded = self._load(Int32(0))
        for first in cutlass.range(0, length, self.chunk, unroll=1):
            buffer = divide(first, self.chunk) & 1
            self._stage(loaded, first, buffer)
            cute.arch.sync_threads()
            for token in cutlass.range(
                0, cutlass.min(length - first, self.chunk), unroll, unroll=1
            ):
                for ahead in cutlass.range_constexpr(unroll):
                    self._advance(first + token + ahead, self._read(token + ahead, buffer))


SCHEDULES = {"step": StepSchedule, "short": ShortSchedule, "long": LongSchedule}
