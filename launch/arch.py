"""The GPU architectures that kernels are compiled for."""

import dataclasses
import functools

import torch

KIB = 1024
# CUDA keeps this much of an SM's shared memory for each resident block.
RESERVED_PER_BLOCK = KIB


@dataclasses.dataclass(frozen=True)
class Arch:
    sm: int
    shared_per_sm: int
    sm_count: int  # the device's own, or a typical part's when only a name was given

    @property
    def name(self) -> str:
        return f"sm_{self.sm}"

    @property
    def target(self) -> str:
        return self.name + ("a" if self.sm >= 90 else "")

    @property
    def has_pdl(self) -> bool:
        return self.sm >= 90

    @property
    def converts_fp8(self) -> bool:
        return self.sm >= 89

    def shared_per_block(self, blocks_per_sm: int = 1) -> int:
        return self.shared_per_sm // blocks_per_sm - RESERVED_PER_BLOCK


ARCHS = {
    arch.name: arch
    for arch in (
        Arch(80, 164 * KIB, 108),
        Arch(86, 100 * KIB, 84),
        Arch(89, 100 * KIB, 142),
        Arch(90, 228 * KIB, 132),
        Arch(100, 228 * KIB, 148),
        Arch(103, 228 * KIB, 160),
        Arch(120, 100 * KIB, 188),
        Arch(121, 100 * KIB, 48),
    )
}


def named_arch(name: str) -> Arch:
    arch = ARCHS.get(name.removesuffix("a")) if isinstance(name, str) else None
    if arch is None:
        raise ValueError(f"arch is {name!r}; accepted: {', '.join(ARCHS)}")
    return arch


@functools.cache
def device_arch(index: int) -> Arch:
    properties = torch.cuda.get_device_properties(index)
    arch = named_arch(f"sm_{properties.major}{properties.minor}")
    return dataclasses.replace(arch, sm_count=properties.multi_processor_count)


@functools.cache
def _has_one_device() -> bool:
    return torch.cuda.device_count() <= 1


def is_current_device(index: int) -> bool:
    return _has_one_device() or torch.cuda.current_device() == index
