"""The process-wide default for programmatic dependent launch."""

import os

_override: bool | None = None
_from_environment = os.environ.get("CUTE_KERNELS_PDL", "1") != "0"


def set_pdl(enabled: bool | None) -> None:
    """Set what `enable_pdl=None` means. None returns to the default, `CUTE_KERNELS_PDL`."""
    if enabled is not None and not isinstance(enabled, bool):
        raise TypeError(f"enabled is {enabled!r}; accepted: True, False or None")
    global _override
    _override = enabled


def use_pdl(enable_pdl: bool | None, gpu_has_pdl: bool) -> int:
    if enable_pdl is None:
        enable_pdl = _from_environment if _override is None else _override
    return 1 if enable_pdl and gpu_has_pdl else 0
