"""Compiled kernels, cached in memory and on disk.

An entry is an object file followed by its SHA-256. It is written under a temporary name and then
renamed, so racing or killed writers leave no partial entry, and a damaged one is compiled again.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import platform
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import cute_kernels
from cute_kernels.launch.arch import Arch

logger = logging.getLogger("cute_kernels")

_ENTRY_POINT = "cute_kernels_entry"
_DIGEST_BYTES = hashlib.sha256().digest_size
_HOST_PACKAGES = ("launch", "reference", "compat", "integrations")
_loaded: dict[tuple["KernelConfig", str], Callable[..., None]] = {}
_compiler_lock = threading.RLock()  # the DSL keeps global state while it traces


class KernelConfig(Protocol):
    """A frozen dataclass. Its repr is the cache key, so no field can be left out of it."""

    @property
    def label(self) -> str: ...

    def build(self) -> tuple[Any, tuple[Any, ...]]: ...


def cache_directory() -> Path:
    if chosen := os.environ.get("CUTE_KERNELS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "cute-kernels"


@functools.cache
def dsl_version() -> str:
    return importlib.metadata.version("nvidia-cutlass-dsl")


@functools.cache
def _source_digest() -> str:
    root = Path(cute_kernels.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        if path.relative_to(root).parts[0] not in _HOST_PACKAGES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def entry_path(config: KernelConfig, arch: Arch) -> Path:
    key = repr((config, arch.target, _source_digest(), dsl_version(), platform.machine()))
    name = f"{config.label}_{arch.name}_{hashlib.sha256(key.encode()).hexdigest()[:24]}.o"
    return cache_directory() / name


def compile_kernel(config: KernelConfig, arch: Arch, options: str = "") -> Any:
    import cutlass.cute as cute

    with _compiler_lock:
        function, arguments = config.build()
        stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
        options = f"--enable-tvm-ffi --gpu-arch {arch.target} {options}"
        return cute.compile(function, *arguments, stream, options=options)


def _compile_object(config: KernelConfig, arch: Arch) -> bytes:
    if os.environ.get("CUTE_KERNELS_NO_JIT", "0") not in ("", "0"):
        raise RuntimeError(
            f"CUTE_KERNELS_NO_JIT is set, and {cache_directory()} has no {arch.name} kernel for "
            f"{config}. Fill the cache with cute_kernels.precompile."
        )
    started = time.perf_counter()
    with _compiler_lock, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        compile_kernel(config, arch).export_to_c(str(path), function_name=_ENTRY_POINT)
        code = path.read_bytes()
    seconds = time.perf_counter() - started
    logger.info("compiled %s for %s in %.1f s", config.label, arch.name, seconds)
    return code


def _read_entry(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write_entry(path: Path, code: bytes) -> None:
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(code + hashlib.sha256(code).digest())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def cached_object(config: KernelConfig, arch: Arch, must_store: bool = False) -> bytes:
    """The kernel's object code, from the disk or else from the compiler. Needs no GPU."""
    path = entry_path(config, arch)
    code = _read_entry(path)
    if code is None:
        code = _compile_object(config, arch)
        try:
            _write_entry(path, code)
        except OSError as error:
            if must_store:
                raise
            logger.warning("%s stays in memory only: %s", config.label, error)
    return code


def _load_object(code: bytes) -> Callable[..., None]:
    import cutlass.cute as cute

    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(code)
        file.flush()
        return getattr(cute.runtime.load_module(file.name, enable_tvm_ffi=True), _ENTRY_POINT)


def load_kernel(config: KernelConfig, arch: Arch) -> Callable[..., None]:
    """A function that takes torch tensors and launches on torch's current stream.

    It stays loaded for the life of the process, since a captured graph may refer to it.
    """
    key = (config, arch.target)
    if key not in _loaded:
        with _compiler_lock:
            if key not in _loaded:
                _loaded[key] = _load_object(cached_object(config, arch))
    return _loaded[key]
