"""A sequence, and the two schedules that take it a token at a time."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run, Stored
from cute_kernels.wkv.config import WkvConfig
from cute_kernels.wkv.decay import expm1, log_decay
from cute_kernels.wkv.state import VECTOR, StateTile, Step

W, V = 1, 3  # their places among the six inputs


class Sequence(TraceObject):
    """One head of one sequence. Tensors are (token, channel)."""

    def __init__(self, inputs: list[cute.Tensor], y: cute.Tensor, length: Int32) -> None:
        self.inputs, self.y, self.length = inputs, y, length

    def report(self, token: Int32, channel: Int32, value: Float32) -> None:
        self.y[token, channel] = value.to(self.y.element_type)


class Schedule(TraceObject):
    """Made before the PDL wait, for the block's rows of the state from `first_row` on."""

    def __init__(self, config: WkvConfig, first_row: Int32) -> None:
        raise NotImplementedError

    def prefetch(self, state: cute.Tensor) -> None:
        """A hint."""

    def run(self, state: cute.Tensor, sequence: Sequence) -> None:
        """The sequence is not empty."""
        raise NotImplementedError


class StepSchedule(Schedule):
    """Each thread reads the inputs that it needs straight from global memory."""

    def __init__(self, config: WkvConfig, first_row: Int32) -> None:
        self.rows, self.tile = config.thread_rows, StateTile(config, first_row)

    def prefetch(self, state: cute.Tensor) -> None:
        self.tile.prefetch(state)

    def run(self, state: cute.Tensor, sequence: Sequence) -> None:
        self.tile.load(state)
        self._advance_through(sequence)
        self.tile.store(state)

    def _load(self, sequence: Sequence, token: Int32) -> list[list[Stored]]:
        tile = self.tile
        return [
            [Run(x[token, None], tile.first_row, self.rows, self.rows).load()]
            if index == V
            else [Run(x[token, None], column, VECTOR, VECTOR).load() for column in tile.columns]
            for index, x in enumerate(sequence.inputs)
        ]

    @staticmethod
    def _as_step(loaded: list[list[Stored]]) -> Step:
        values = [[value for stored in parts for value in stored.widened()] for parts in loaded]
        values[W] = [expm1(log_decay(w)) for w in values[W]]
        return Step(*values)

    @cute.jit
    def _advance(self, sequence: Sequence, token: Int32, step: Step) -> None:
        value = self.tile.advance(step)
        if self.tile.reports:
            sequence.report(token, self.tile.reported_row, value)

    @cute.jit
    def _advance_through(self, sequence: Sequence) -> None:
        for token in cutlass.range(sequence.length, unroll=1):
            self._advance(sequence, token, self._as_step(self._load(sequence, token)))


class ShortSchedule(StepSchedule):
    """The same, with the next token's inputs on their way while this one's are used."""

    def _take(self, loaded: list[list[Stored]], sequence: Sequence, following: Int32) -> Step:
        step = self._as_step(loaded)
        for held, new in zip(loaded, self._load(sequence, following), strict=True):
            for target, source in zip(held, new, strict=True):
                target.overwrite(source)
        return step

    @cute.jit
    def _advance_through(self, sequence: Sequence) -> None:
        loaded, last = self._load(sequence, Int32(0)), sequence.length - 1
        for token in cutlass.range(sequence.length, unroll=1):
            step = self._take(loaded, sequence, cutlass.min(token + 1, last))
            self._advance(sequence, token, step)
