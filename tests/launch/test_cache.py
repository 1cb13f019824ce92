import dataclasses
import logging
import os
import signal
import subprocess
import sys

import pytest
import torch

import cute_kernels as ck
from cute_kernels.launch import cache
from cute_kernels.launch.arch import ARCHS
from cute_kernels.sharding.config import MergeConfig

CONFIG, ARCH = MergeConfig("bfloat16", 2, 8), ARCHS["sm_90"]
# Stands in for the compiler, so that many processes start quickly and write at the same moment.
WRITER = """
import os, pathlib, signal, sys
from cute_kernels.launch import cache
from tests.launch.test_cache import ARCH, CONFIG
code = bytes(range(256)) * 40000
cache._compile_object = lambda config, arch: code
if sys.argv[1] == "die":
    write = pathlib.Path.write_bytes
    def die_halfway(path, data):
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.write_bytes = die_halfway
print(flush=True)
sys.stdin.read()
path = cache.entry_path(CONFIG, ARCH)
for _ in range(5):
    assert cache.cached_object(CONFIG, ARCH) == code
    cache._write_entry(path, code)
    assert cache._read_entry(path) == code
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUTE_KERNELS_NO_JIT", raising=False)
    caplog.set_level(logging.INFO, "cute_kernels")
    return tmp_path / "cache"


def compiles(caplog):
    return sum(record.getMessage().startswith("compiled") for record in caplog.records)


def run_writers(count, mode):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, mode], **pipes) for _ in range(count)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    return [writer.wait(timeout=120) for writer in writers]


def test_a_kernel_is_compiled_once_and_then_needs_no_jit(caplog, monkeypatch):
    code = cache.cached_object(CONFIG, ARCH)
    monkeypatch.setenv("CUTE_KERNELS_NO_JIT", "1")
    assert cache.cached_object(CONFIG, ARCH) == code and compiles(caplog) == 1
    assert callable(cache._load_object(code))
    with pytest.raises(RuntimeError, match="CUTE_KERNELS_NO_JIT"):
        cache.cached_object(CONFIG, ARCHS["sm_80"])


def test_the_key_covers_the_config_the_arch_the_source_and_the_dsl(monkeypatch):
    paths = {cache.entry_path(CONFIG, ARCH), cache.entry_path(CONFIG, ARCHS["sm_80"])}
    paths.add(cache.entry_path(dataclasses.replace(CONFIG, rank=3), ARCH))
    for name in ("_source_digest", "dsl_version"):
        monkeypatch.setattr(cache, name, lambda: "another")
        paths.add(cache.entry_path(CONFIG, ARCH))
    paths.add(cache.entry_path(CONFIG, dataclasses.replace(ARCH, sm_count=114)))
    assert len(paths) == 5


@pytest.mark.parametrize("damage", [lambda x: x[:-100], lambda x: b"", lambda x: b"?" + x[1:]])
def test_a_damaged_entry_is_compiled_again(caplog, damage):
    cache.cached_object(CONFIG, ARCH)
    path = cache.entry_path(CONFIG, ARCH)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached_object(CONFIG, ARCH) == cache._read_entry(path) and compiles(caplog) == 2


def test_eight_processes_at_once(folder):
    assert run_writers(8, "race") == [0] * 8
    assert list(folder.iterdir()) == [cache.entry_path(CONFIG, ARCH)]


def test_a_killed_writer_leaves_no_entry(folder):
    assert run_writers(1, "die") == [-signal.SIGKILL]
    assert len(list(folder.iterdir())) == 1 and not cache.entry_path(CONFIG, ARCH).exists()
    assert cache.cached_object(CONFIG, ARCH).startswith(b"\x7fELF")


def test_a_read_only_directory_still_serves_and_compiles(folder, caplog, monkeypatch):
    stored = cache.cached_object(CONFIG, ARCH)
    write = type(folder).write_bytes

    def refuse_in_folder(path, data):  # permissions would not stop root
        if path.parent == folder:
            raise PermissionError(13, os.strerror(13))
        return write(path, data)

    monkeypatch.setattr(type(folder), "write_bytes", refuse_in_folder)
    assert cache.cached_object(CONFIG, ARCH) == stored
    assert cache.cached_object(CONFIG, ARCHS["sm_80"]).startswith(b"\x7fELF")
    assert "stays in memory only" in caplog.text
    with pytest.raises(PermissionError):
        ck.precompile(ck.rms_norm, torch.empty(2, 8, device="meta"), arch="sm_90")
