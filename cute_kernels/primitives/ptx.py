"""Inline PTX, for the few instructions that the DSL lacks or refuses on SM80."""

from typing import Any

from cutlass import Float32, Int32, Int64, Uint16, Uint32
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import BaseDSL

_CONSTRAINTS = {Uint16: "h", Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def ptx(text: str, result: Any, *operands: Any, pure: bool = True) -> Any:
    """Emit `text`, in which $0 is the result (unless `result` is None) and the operands follow.

    An impure instruction is never moved across memory accesses, merged or dropped.
    """
    constraints = [] if result is None else ["=" + _CONSTRAINTS[result]]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    value = llvm.inline_asm(
        None if result is None else result.mlir_type,
        [operand.ir_value() for operand in operands],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
        is_align_stack=False,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    return None if result is None else result(value)


def target_sm() -> int:
    """The compute capability being compiled for, such as 90."""
    arch = BaseDSL._get_dsl().get_arch_enum()
    return int(arch.major * 10 + arch.minor)
