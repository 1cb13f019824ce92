"""Every kernel compiles for every architecture that it serves, to the intended machine code."""

import importlib.metadata
import re
import shutil
import subprocess

import pytest
import torch

import cute_kernels as ck
from cute_kernels.launch.cache import compile_kernel
from cute_kernels.launch.cli.model_calls import meta
from cute_kernels.launch.explain import resolve
from tests.attention.problems import BF16, FP8, FP16, INT8

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("error")]
FP32 = torch.float32
FAMILIES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
ALL_ARCHS = [*FAMILIES, "sm_103", "sm_121"]
MAX_STATIC_SHARED = 48 * 1024
# What a call with no `kernel` must contain, as PTX.
INSTRUCTIONS = {
    "hopper": ["cp.async.bulk.tensor", "wgmma.mma_async", "mbarrier"],
    "sm120": ["cp.async.bulk.tensor", "mma.sync", "mbarrier"],
    "ampere": ["cp.async.cg", "mma.sync", "mbarrier"],
    "noaux_tc": ["redux.sync"],
    "long": ["mma.sync", "mbarrier"],
}


def xqa(
    dtype=FP8,
    head_dim=128,
    rows=(),
    heads=64,
    page_size=64,
    kv_heads=8,
    op=ck.xqa_decode,
    **options,
):
    cache, q = (
        meta(9, page_size, kv_heads, head_dim, dtype=dtype),
        meta(4, *rows, heads, head_dim, dtype=BF16),
    )
    if op is ck.xqa_beam_decode:
        return (op, q, cache, cache, meta(4, *rows, 8), meta(4), meta(4, *rows, 99)), options
    return (op, q, cache, cache, meta(4, 8), meta(4)), options


def mla(heads, q_dtype, cache_dtype, rows=(), page_size=64):
    q, cache = meta(4, *rows, heads, 576, dtype=q_dtype), meta(9, page_size, 576, dtype=cache_dtype)
    return (ck.mla_decode, q, cache, meta(4, 8), meta(4)), {"softmax_scale": 1.0}


def norm(width, dtype=BF16, fused=False, **options):
    x, weight = meta(4, width, dtype=dtype), meta(width, dtype=dtype)
    return ((ck.fused_add_rms_norm, x, x, weight) if fused else (ck.rms_norm, x, weight)), options


def wkv(batch, tokens, dtype=FP16):
    state, x = meta(batch, 64, 64, 64, dtype=FP32), meta(batch, tokens, 4096, dtype=dtype)
    return (ck.rwkv7_wkv, state, *[x] * 6), {}


def gather(beams):
    return (ck.gather_tree, *[meta(2, beams, 99)] * 2, meta(2, beams), meta(2)), {}


THREE = ["sm_80", "sm_90", "sm_120"]
# name: (call, architectures, the most registers that a thread may use)
KERNELS = {
    "fp8": (xqa(), ALL_ARCHS, 168),
    "bf16": (xqa(BF16), FAMILIES, 168),
    "int8": (xqa(INT8, out_dtype=INT8), THREE, 168),
    "fp8 d64": (xqa(head_dim=64), ["sm_90"], 96),
    "fp8 d256 page 16": (xqa(head_dim=256, heads=128, page_size=16), THREE, 168),
    "fp8 one KV head": (xqa(heads=8, kv_heads=1), ["sm_90"], 168),
    "bf16 d256": (xqa(BF16, 256), ["sm_86", "sm_90"], 255),
    "drafts": (xqa(rows=(4,), softcap=30.0, out_dtype=FP8), THREE, 168),
    "ragged": (xqa(BF16, cu_seqlens_q=meta(5), max_seqlen_q=2, split_size=256), THREE, 168),
    "append": (xqa(heads=80, op=ck.xqa_append_decode), THREE, 168),
    "beams": (xqa(rows=(4,), op=ck.xqa_beam_decode, context_lens=meta(4)), THREE, 168),
    "mla bf16": (mla(16, BF16, BF16), ALL_ARCHS, 255),
    "mla mixed": (mla(32, BF16, FP8), THREE, 255),
    "mla fp8": (mla(16, FP8, FP8), THREE, 255),
    "mla wide": (mla(128, BF16, BF16), ["sm_90"], 184),
    "mla fp8 128": (mla(128, FP8, FP8), ["sm_90"], 200),
    "mla wide drafts": (mla(64, FP16, FP16, (3,), 16), ["sm_90"], 184),
    "mla fp8 drafts": (mla(128, FP8, FP8, (2,), 32), ["sm_90"], 200),
    "norm": (norm(4096), ALL_ARCHS, 80),
    "norm narrow fp8": (norm(128, out=meta(4, 128, dtype=FP8)), THREE, 48),
    "norm fused": (norm(8192, fused=True), THREE, 96),
    "norm widest": (norm(262144, FP32), THREE, 128),
    "routing": (
        ((ck.noaux_tc, meta(4, 256, dtype=FP32), meta(256, dtype=FP32), 8, 4, 8, 2.5), {}),
        ALL_ARCHS,
        56,
    ),
    "gather_tree": (gather(4), ALL_ARCHS, 255),
    "gather_tree one": (gather(1), THREE, 64),
    "wkv step": (wkv(1, 1), ALL_ARCHS, 96),
    "wkv short": (wkv(1, 2), THREE, 168),
    "wkv long": (wkv(8, 99), ALL_ARCHS, 128),
    "wkv spread": (wkv(1, 99), ["sm_90", "sm_120"], 255),
    "wkv long fp32": (wkv(8, 99, FP32), THREE, 128),
    "merge": (
        ((ck.merge_attention, meta(2, 4, 128, dtype=BF16), meta(2, 4, dtype=FP32)), {}),
        ALL_ARCHS,
        64,
    ),
}


def nvdisasm():
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") if not shutil.which("nvdisasm") else []
    return next((file.locate() for file in files if file.name == "nvdisasm"), "nvdisasm")


@pytest.mark.parametrize(("name", "arch"), [(n, a) for n, k in KERNELS.items() for a in k[1]])
def test_instructions_and_resources(name, arch, tmp_path):
    (call, options), _, max_registers = KERNELS[name]
    selection, target, _ = resolve(*call, **options, arch=arch)
    compile_kernel(selection.config, target, f"--keep-ptx --keep-cubin --dump-dir {tmp_path}")
    ptx = next(tmp_path.glob("*.ptx")).read_text()
    sass = subprocess.check_output([nvdisasm(), "-c", next(tmp_path.glob("*.cubin"))], text=True)

    for instruction in INSTRUCTIONS.get(selection.kernel, []):
        assert instruction in ptx
    if selection.kernel == "hopper" and call[2].dtype == FP8:
        assert "QGMMA" in sass
    assert ("multicast" in ptx) == (getattr(selection.config, "cluster", 1) > 1)
    if selection.kernel == "sm120" and call[1].dtype == FP8:
        assert "QMMA" in sass
    assert len(re.findall(r"\b(STL|LDL)\b", sass)) == 0, "spills"
    assert max(map(int, re.findall(r"\bR(\d+)", sass))) < max_registers
    assert getattr(selection.config, "shared_bytes", 0) <= target.shared_per_block()

    for entry in ptx.split(".entry")[1:]:
        static = re.findall(r"\.shared .*\[(\d+)\]", entry)
        assert sum(map(int, static)) <= MAX_STATIC_SHARED
        before, wait, _ = entry.partition("griddepcontrol.wait")
        assert bool(wait) == target.has_pdl
        assert not (wait and re.search(r"\b(ld|st|atom|red)\.[\w.]*global|cp\.async", before))
