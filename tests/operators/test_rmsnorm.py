import dataclasses
import random

import pytest
import torch

import cute_kernels as ck
from cute_kernels.launch import operator, rmsnorm
from cute_kernels.launch.arch import device_arch
from cute_kernels.reference.numeric import round_to
from tests.attention.problems import BF16, FP8, FP16, code_of, same_bits

FP32 = torch.float32


def exact_norm(x, weight=None, eps=1e-6, offset=0.0):
    weight = None if weight is None else weight.double() + offset
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight, eps)


def assert_rounded_once(out, exact):
    """Within half a unit in the last place, and the little that fp32 arithmetic adds."""
    info = torch.finfo(out.dtype)
    exact = exact.clamp(info.min, info.max)
    unit = info.eps * exact.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
    assert ((out.double() - exact).abs() <= unit / 2 + 2e-6 * exact.abs()).all()


def randn(*shape, dtype=BF16, device):
    return torch.randn(shape, device=device).to(dtype)


WIDTHS = [1, 7, 128, 513, 2688, 7168, 16384, 16392, 50001, 262144]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_rows_bits_do_not_depend_on_its_batch(device, width, dtype):
    rows = 600 if width <= 16384 and device == "cuda" else 19 if width < 4096 else 3
    x, weight = (
        randn(rows, width, dtype=dtype, device=device),
        randn(width, dtype=dtype, device=device),
    )
    out = ck.rms_norm(x, weight)
    assert_rounded_once(out, exact_norm(x, weight))
    assert same_bits(ck.rms_norm(x[-1:], weight), out[-1:])


@pytest.mark.parametrize("width", [100, 4096, 40000])
@pytest.mark.parametrize(("dtype", "residual_dtype"), [(FP16, FP16), (BF16, FP32)])
def test_fused_is_an_add_and_then_a_norm(device, width, dtype, residual_dtype):
    x = randn(5, width, dtype=dtype, device=device)
    residual = randn(5, width, dtype=residual_dtype, device=device)
    weight = randn(width, dtype=FP32, device=device)
    total = (x.float() + residual.float()).to(residual_dtype)
    kept, out = x.clone(), torch.empty_like(x)
    assert ck.fused_add_rms_norm(x, residual.clone(), weight, out=out) is out and same_bits(x, kept)
    assert ck.fused_add_rms_norm(x, residual, weight) is x
    assert same_bits(residual, total) and same_bits(x, out)
    assert_rounded_once(x, exact_norm(total, weight))
    if device == "cuda" or residual_dtype == dtype:
        assert same_bits(x, ck.rms_norm(total, weight).to(dtype))


def test_views_give_the_same_bits(device):
    fused, weight = randn(9, 12 * 128 + 8, device=device), randn(256, device=device)[:128]
    for start in (0, 4, 2, 1):
        q = fused[:, start : start + 4 * 128].unflatten(1, (4, 128))
        expected = ck.rms_norm(q.contiguous(), weight)
        assert_rounded_once(expected, exact_norm(q, weight))
        assert same_bits(ck.rms_norm(q, weight), expected)
        before = fused.clone()
        assert ck.rms_norm(q, weight, out=q) is q and same_bits(q, expected)
        before[:, start : start + 4 * 128] = expected.flatten(1)
        assert same_bits(fused, before)
    columns = randn(128, 9, device=device).T
    assert same_bits(ck.rms_norm(columns, weight), ck.rms_norm(columns.contiguous(), weight))
    one_row = fused.as_strided((1, 128), (3, 1))
    assert same_bits(ck.rms_norm(one_row, weight), ck.rms_norm(fused[0, :128], weight)[None])


def test_slices_of_one_tensor_may_be_input_and_output(device):
    both = randn(6, 256, device=device)
    x, out = both.chunk(2, 1)
    assert same_bits(ck.rms_norm(x, out=out), ck.rms_norm(x))


def test_gemmas_offset_and_a_saturating_fp8_output(device):
    x, weight = randn(4, 2688, device=device), randn(2688, device=device)
    out = torch.empty_like(x, dtype=FP8)
    for scale in (2.0**-8, torch.tensor(2.0**-8, device=device)):
        ck.rms_norm(x, weight, weight_offset=1.0, out=out, out_scale=scale)
        assert_rounded_once(out, exact_norm(x, weight, offset=1.0) * 256)
        assert out.float().abs().max() == 448


def test_edge_values(device):
    assert ck.rms_norm(torch.empty(3, 0, 2520, device=device)).shape == (3, 0, 2520)
    x = torch.zeros(3, 128, dtype=FP16, device=device)
    x[1], x[2] = torch.nan, 60000
    out = ck.rms_norm(x, eps=1e-12)
    assert (out[0] == 0).all() and out[1].isnan().all() and (out[2] == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(175000, 12288), (2**15 + 1, 2**17)])
@pytest.mark.xdist_group("huge")  # one at a time, to fit the GPU's memory
def test_the_last_row_of_a_huge_tensor(shape):
    x = torch.empty(shape, dtype=FP16, device="cuda")
    last = x[-1].normal_().clone()
    ck.rms_norm(x, out=x)
    assert_rounded_once(x[-1], exact_norm(last))


@pytest.mark.hopper
def test_sm80s_paths(monkeypatch):
    """Two passes in place of a cluster, and FP8 rounding in software."""
    select = rmsnorm.RmsNorm.select
    sm80 = dataclasses.replace(device_arch(0), sm=80)
    monkeypatch.setattr(rmsnorm.RmsNorm, "select", lambda self, call, _: select(self, call, sm80))
    monkeypatch.setattr(operator.OPERATORS["fused_add_rms_norm"], "_plans", {})
    x, residual = randn(2, 3, 70000, device="cuda")
    weight = torch.logspace(-5, 3, 70000, device="cuda")
    out = ck.fused_add_rms_norm(x, residual, weight, out=torch.empty_like(x, dtype=FP8))
    exact = exact_norm(residual, weight)
    assert_rounded_once(out, exact)
    assert (code_of(out) != code_of(round_to(exact, FP8))).sum() < 10


@pytest.mark.parametrize("seed", range(12))
def test_sweep(device, seed):
    rng = random.Random(seed)
    dtype, width = rng.choice([FP16, BF16, FP32]), rng.randint(1, 2 ** rng.randint(2, 15))
    weight_dtype, residual_dtype = (rng.choice([None, dtype, FP32]) for _ in range(2))
    out_dtype, pad = rng.choice([dtype, dtype, FP8]), rng.choice([1, 2, 8, 16])
    for _ in range(16 if device == "cuda" else 2):
        shape = (rng.randint(1, 3), rng.randint(1, 9), width + 2 * pad)
        x = randn(*shape, dtype=dtype, device=device)[..., pad:-pad] * 1
        weight = weight_dtype and randn(width, dtype=weight_dtype, device=device)
        guarded = torch.full(shape, 3.0, device=device).to(out_dtype)
        options = dict(out=guarded[..., pad:-pad], eps=rng.choice([0.0, 1e-6, 0.5]))
        if residual_dtype:
            source = randn(*shape, dtype=residual_dtype, device=device)[..., pad:-pad]
            out = ck.fused_add_rms_norm(x, source, weight, **options)
        else:
            source, out = x, ck.rms_norm(x, weight, **options)
        assert_rounded_once(out, exact_norm(source, weight, options["eps"]))
        assert (guarded[..., :pad].float() == 3).all() and (guarded[..., -pad:].float() == 3).all()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda c: c["x"].int()),
        ("x", lambda c: c["x"][:1].expand(4, -1)),
        ("residual", lambda c: c["residual"][:3]),
        ("residual", lambda c: c["residual"].half()),
        ("residual", lambda c: None),
        ("x", lambda c: c["residual"]),
        ("weight", lambda c: c["weight"][:-1]),
        ("weight", lambda c: c["weight"].to("meta")),
        ("out", lambda c: c["residual"]),
        ("out", lambda c: c["x"].float()),
        ("eps", lambda c: -1.0),
        ("eps", lambda c: float("nan")),
        ("out_scale", lambda c: 0.0),
        ("out_scale", lambda c: c["weight"].float()),
        ("enable_pdl", lambda c: "yes"),
    ],
)
def test_bad_arguments_leave_the_buffers_alone(device, name, change):
    x, residual = randn(2, 4, 64, device=device)
    call = dict(x=x, residual=residual, weight=randn(64, device=device))
    before = x.clone(), residual.clone()
    with pytest.raises((TypeError, ValueError), match=f"{name}.*accepted"):
        ck.fused_add_rms_norm(**call | {name: change(call)})
    assert same_bits(x, before[0]) and same_bits(residual, before[1])


def test_a_repeated_call_returns_a_fresh_contiguous_output(device):
    x, weight = randn(3, 5, 64, device=device), randn(64, device=device)
    first = ck.rms_norm(x, weight)
    with torch.inference_mode():
        again = ck.rms_norm(x.transpose(0, 1).contiguous().transpose(0, 1), weight)
    assert same_bits(again, first) and again.data_ptr() != first.data_ptr()
    assert again.is_contiguous() and again.device == x.device


def test_a_repeated_call_still_refuses_a_bad_weight(device):
    x, weight = randn(4, 64, device=device), randn(64, device=device)
    ck.rms_norm(x, weight)
    for bad in (weight[:32], weight[None], weight.to("meta"), weight.half()):
        with pytest.raises((TypeError, ValueError), match=r"weight.*accepted"):
            ck.rms_norm(x, bad)
