"""Helper objects that live only while a kernel is traced."""

from typing import Any


class TraceObject:
    """May be used inside dynamic loops and branches, because it carries nothing through them.

    So its attributes must never be reassigned there. State that changes lives in register tensors.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> "TraceObject":
        return self
