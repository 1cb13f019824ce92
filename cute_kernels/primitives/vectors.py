"""Short runs of adjacent elements, moved in the widest accesses that their alignment allows."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint8, Uint16, Uint32

from cute_kernels.primitives.numeric import narrow, storage_type
from cute_kernels.primitives.sync import prefetch_if
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject


class Stored(TraceObject):
    """Elements in registers, packed as in memory: unpacked, each would take a whole register."""

    def __init__(self, dtype: Any, length: int, vector: int) -> None:
        self.dtype, self.length = dtype, length
        self.word = {8: Uint8, 16: Uint16}.get(vector * dtype.width, Uint32)
        per_access = vector * dtype.width // self.word.width
        self.words = cute.make_rmem_tensor((per_access, length // vector), self.word)

    @classmethod
    def rounded(
        cls, values: list[Float32], dtype: Any, vector: int, native_fp8: bool = True
    ) -> "Stored":
        stored = cls(dtype, len(values), vector)
        if dtype.width == 8:
            for index, value in enumerate(values):
                stored.elements()[index] = narrow(value, dtype, native_fp8)
        else:
            wide = cute.make_rmem_tensor(len(values), Float32)
            for index, value in enumerate(values):
                wide[index] = value
            stored.elements().store(wide.load().to(dtype))
        return stored

    def elements(self) -> cute.Tensor:
        pointer = cute.recast_ptr(self.words.iterator, dtype=storage_type(self.dtype))
        return cute.make_tensor(pointer, self.length)

    def overwrite(self, source: "Stored") -> None:
        self.words.store(source.words.load())

    def widened(self) -> list[Float32]:
        values = self.elements().load().to(Float32)
        return [values[index] for index in range(self.length)]


class Run(TraceObject):
    """`length` elements of a row from `start` on, in accesses of `vector`.

    Those from `limit` on read as zero and are not written. `vector` divides `start` and `limit`.
    """

    def __init__(
        self, row: cute.Tensor, start: Int32, length: int, vector: int, limit: Int32 | None = None
    ) -> None:
        self.row, self.start, self.length, self.vector, self.limit = (
            row,
            start,
            length,
            vector,
            limit,
        )

    def _accesses(self, word: Any) -> list[tuple[Boolean, cute.Tensor]]:
        starts = [self.start + offset for offset in range(0, self.length, self.vector)]
        return [
            (
                Boolean(True) if self.limit is None else start < self.limit,
                cute.recast_tensor(vector_at(self.row, start, self.vector), word),
            )
            for start in starts
        ]

    def load(self) -> Stored:
        stored = Stored(self.row.element_type, self.length, self.vector)
        stored.words.fill(0)
        for index, (wanted, source) in enumerate(self._accesses(stored.word)):
            copy_if(wanted, source, stored.words[None, index])
        return stored

    def store(self, values: list[Float32], native_fp8: bool = True) -> Stored:
        """Round the values once and write them. Returns them as stored."""
        stored = Stored.rounded(values, self.row.element_type, self.vector, native_fp8)
        for index, (wanted, target) in enumerate(self._accesses(stored.word)):
            copy_if(wanted, stored.words[None, index], target)
        return stored

    def prefetch(self) -> None:
        """Of the runs that make up a row, the first in each 64 bytes asks for them."""
        size = self.row.element_type.width // 8
        wanted = (self.start * size) & 63 < self.length * size
        if self.limit is not None:
            wanted &= self.start < self.limit
        prefetch_if(wanted, vector_at(self.row, self.start, 1).iterator)


@cute.jit
def copy_if(wanted: Boolean, source: cute.Tensor, target: cute.Tensor) -> None:
    if wanted:
        cute.autovec_copy(source, target)
