import itertools

import pytest
import torch

import cute_kernels as ck
from cute_kernels.launch import pdl
from cute_kernels.launch.arch import ARCHS
from cute_kernels.launch.attention.workspace import _DEFAULT_BYTES_PER_SM
from cute_kernels.launch.cli.model_calls import meta
from cute_kernels.launch.explain import resolve
from tests.attention.problems import BF16, FP8, INT8


def decode(batch=4, pages=8, head_dim=128, heads=64, dtype=FP8, drafts=(), page_size=64):
    cache = meta(99, page_size, 8, head_dim, dtype=dtype)
    q = meta(batch, *drafts, heads, head_dim, dtype=BF16)
    return ck.xqa_decode, q, cache, cache, meta(batch, pages), meta(batch)


def mla(heads=16, q_dtype=BF16, cache_dtype=BF16):
    q, cache = meta(4, heads, 576, dtype=q_dtype), meta(9, 64, 576, dtype=cache_dtype)
    return ck.mla_decode, q, cache, meta(4, 8), meta(4)


@pytest.mark.parametrize("arch", ARCHS)
def test_what_each_arch_gets(arch):
    assert ck.explain(*decode(), arch=arch).kernel == ("hopper" if arch == "sm_90" else "ampere")
    expected = {"sm_90": "hopper", "sm_120": "sm120", "sm_121": "sm120"}.get(arch, "ampere")
    assert ck.explain(*mla(), softmax_scale=1.0, arch=arch).kernel == expected


def test_explain_says_why_others_were_passed_over():
    explanation = ck.explain(*decode(dtype=INT8), arch="sm_90")
    assert explanation.kernel == "ampere" and "int8" in explanation.passed_over["hopper"]
    assert "not hopper: it needs sm_90, not sm_80" in str(ck.explain(*decode(), arch="sm_80"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kernel="hopper", arch="sm_120"), "cannot serve this call: it needs sm_90"),
        (dict(kernel="volta", arch="sm_90"), "kernel is 'volta'; accepted"),
        (dict(kernel="ampere@sm_7", arch="sm_90"), "arch is 'sm_7'; accepted"),
        (dict(arch="sm_70"), "arch is 'sm_70'; accepted"),
    ],
)
def test_a_forced_kernel_never_substitutes(options, message):
    with pytest.raises(ValueError, match=message):
        ck.explain(*decode(), **options)


def test_neither_batch_nor_length_changes_the_kernel_or_grows_the_workspace():
    shapes = itertools.product((1, 7, 1024), (1, 2048, 16384))
    resolved = [resolve(*decode(batch, pages), arch="sm_90") for batch, pages in shapes]
    assert len({(selection.config, found.workspace_bytes) for selection, _, found in resolved}) == 1


@pytest.mark.parametrize("arch", ARCHS)
def test_every_shape_fits_shared_memory_and_the_default_workspace(arch):
    shapes = itertools.product(
        (16, 128, 192, 256), (8, 128, 512), (FP8, BF16), ((), (64,)), (8, 256)
    )
    calls = [(decode(4, 8, *shape), {}) for shape in shapes]
    for heads, dtypes in itertools.product(
        (1, 16, 32, 128), [(BF16, BF16), (BF16, FP8), (FP8, FP8)]
    ):
        calls.append((mla(heads, *dtypes), {"softmax_scale": 1.0}))
    for call, options in calls:
        selection, target, found = resolve(*call, **options, arch=arch)
        assert found.workspace_bytes <= target.sm_count * _DEFAULT_BYTES_PER_SM
        config = selection.config
        assert config.slots >= 2
        assert config.blocks_per_sm * (config.shared_bytes + 1024) <= target.shared_per_sm


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "step"), (2, "short"), (4096, "long")])
def test_wkvs_schedule_follows_the_length(tokens, kernel):
    state, x = meta(8, 4, 64, 64, dtype=torch.float32), meta(8, tokens, 256, dtype=BF16)
    assert ck.explain(ck.rwkv7_wkv, state, *[x] * 6, arch="sm_90").kernel == kernel


def test_the_pdl_default(monkeypatch):
    monkeypatch.setattr(pdl, "_override", None)
    for from_environment in (True, False):
        monkeypatch.setattr(pdl, "_from_environment", from_environment)
        ck.set_pdl(not from_environment)
        assert pdl.use_pdl(None, True) != from_environment
        assert (
            pdl.use_pdl(True, True)
            and not pdl.use_pdl(False, True)
            and not pdl.use_pdl(True, False)
        )
        ck.set_pdl(None)
        assert pdl.use_pdl(None, True) == from_environment
    with pytest.raises(TypeError, match="accepted"):
        ck.set_pdl(1)
