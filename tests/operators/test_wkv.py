import math
import random

import pytest
import torch

import cute_kernels as ck
from cute_kernels.reference.wkv import recur
from perf.wkv import model_like_inputs
from tests.attention.problems import BF16, FP16, same_bits

FP32 = torch.float32
every_kernel = pytest.mark.parametrize("kernel", ["step", "short", "long"])


def assert_near(actual, exact):
    limit = 1e-4 + (0 if actual.dtype == FP32 else torch.finfo(actual.dtype).eps / 2)
    assert (actual.double() - exact).norm() <= limit * exact.norm()


def check(state, inputs, **options):
    exact_y, exact_state = recur(state, *inputs)
    y = ck.rwkv7_wkv(state, *inputs, **options)
    assert_near(y, exact_y)
    assert_near(state, exact_state)


def test_the_reference_follows_the_scalar_definition():
    state, inputs = torch.randn(1, 1, 64, 64), model_like_inputs((1, 2), 1, FP32, "cpu")
    rows, expected = state[0, 0].double().tolist(), []
    for r, w, k, v, a, b in zip(*(x[0].tolist() for x in inputs), strict=True):
        for i, row in enumerate(rows):
            u = sum(s * a_j for s, a_j in zip(row, a, strict=True))
            for j in range(64):
                decay = math.exp(-math.exp(-0.5) / (1 + math.exp(-w[j])))
                row[j] = row[j] * decay + u * b[j] + v[i] * k[j]
            expected.append(sum(s * r_j for s, r_j in zip(row, r, strict=True)))
    y, final = recur(state, *inputs)
    assert y.flatten().tolist() == pytest.approx(expected)
    torch.testing.assert_close(final[0, 0], torch.tensor(rows, dtype=torch.float64))


@every_kernel
def test_the_worked_examples(device, kernel):
    state = torch.zeros(1, 1, 64, 64, device=device)
    r, _, k, v, _, _ = inputs = model_like_inputs((1, 1), 1, FP32, device)
    assert_near(ck.rwkv7_wkv(state, *inputs, kernel=kernel), v.double() * (k.double() * r).sum())
    inputs = torch.zeros(6, 1, 1, 64, device=device)
    state.zero_()[0, 0, 1, 2] = inputs[0, 0, 0, 2] = 1
    y = ck.rwkv7_wkv(state, *inputs, kernel=kernel).flatten().tolist()
    assert y == pytest.approx([0, 0.738403] + [0] * 62, abs=1e-6)


@every_kernel
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_any_length_and_a_split_across_calls(device, kernel, dtype):
    for batch, heads in [(2, 3)] + [(5, 64)] * (device == "cuda"):
        state = torch.randn(batch, heads, 64, 64, device=device)
        for tokens in (0, 1, 2, 7, 16, 17, 41):
            check(state, model_like_inputs((batch, tokens), heads, dtype, device), kernel=kernel)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "heads"), [("step", 8), ("short", 8), ("long", 8), ("long", 256)]
)
def test_4096_steps_with_w_at_both_extremes(kernel, heads):
    r, w, k, v, a, b = model_like_inputs((1, 4096), heads, FP16, "cuda")
    for head, level in enumerate([-60000, -20, -17, -16, -10, 60000]):
        channels = slice(64 * head, 64 * head + 64)
        w[..., channels] = level
        b[..., channels] *= 1e-3  # forgets almost nothing, so errors add up
    state = torch.randn(1, heads, 64, 64, device="cuda")
    exact_y, exact_state = recur(state, r, w, k, v, a, b)
    y = ck.rwkv7_wkv(state, r, w, k, v, a, b, kernel=kernel)
    assert_near(y, exact_y)
    for head in range(8):
        assert_near(state[0, head], exact_state[0, head])


@every_kernel
def test_a_state_that_only_decays_keeps_its_relative_precision(device, kernel):
    inputs = torch.zeros(6, 1, 70, 64, device=device)
    inputs[0], inputs[1] = 1, 30  # the fastest decay
    check(torch.randn(1, 1, 64, 64, device=device), inputs, kernel=kernel)


@every_kernel
def test_packed_sequences_in_a_strided_pool(device, kernel):
    rng = random.Random(kernel)
    for _ in range(16 if device == "cuda" else 2):
        lengths = [rng.choice([0, 1, 1, 5, 37]) for _ in range(5)]
        slots = rng.sample([0, 1, 2, 3, 4, 5, -1, 6, 2**31 - 1], 5)
        offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        inputs = model_like_inputs((sum(lengths) + 3,), 2, BF16, device)
        layers = torch.randn(6, 3, 2, 64, 64, device=device)
        expected, exact_y = layers.double(), torch.zeros_like(inputs[0], dtype=torch.float64)
        for first, length, slot in zip(offsets.tolist(), lengths, slots, strict=False):
            if 0 <= slot < 6:
                tokens = (x[None, first : first + length] for x in inputs)
                y, state = recur(layers[slot, 1][None], *tokens)
                exact_y[first : first + length], expected[slot, 1] = y[0], state[0]
        guarded = torch.full((len(exact_y) + 2, 130), torch.nan, dtype=BF16, device=device)
        indices = torch.tensor(slots, dtype=torch.int32, device=device)
        options = dict(cu_seqlens=offsets, state_indices=indices, kernel=kernel)
        y = ck.rwkv7_wkv(layers[:, 1], *inputs, out=guarded[1:-1, 1:-1], **options)
        assert_near(y, exact_y)
        assert_near(layers, expected)
        assert (y[exact_y == 0] == 0).all() and guarded.isnan().sum() == guarded.numel() - y.numel()
        untouched = expected == expected.float()
        assert torch.equal(layers[untouched], expected.float()[untouched])


@every_kernel
def test_corrupt_offsets_leave_earlier_sequences_alone(device, kernel):
    inputs, results = model_like_inputs((12,), 1, BF16, device), []
    for offsets in ([0, 4, 8, 10, 12], [0, 4, 2**31 - 1, 9, 2**30]):
        state = torch.ones(4, 1, 64, 64, device=device)
        offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        y = ck.rwkv7_wkv(state, *inputs, cu_seqlens=offsets, kernel=kernel)
        results.append((y[:4], state[0]))
    assert all(map(same_bits, *results))


def test_slices_of_a_fused_projection_and_misaligned_views(device):
    inputs = model_like_inputs((2, 5), 2, FP16, device)
    for pad in (0, 1):
        fused = torch.nn.functional.pad(torch.cat(inputs, 2), (pad, 0))
        check(torch.randn(2, 2, 64, 64, device=device), fused[..., pad:].chunk(6, 2))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("state", lambda c: c["state"].half()),
        ("state", lambda c: c["state"].view(2, 8, 32, 32)),
        ("state", lambda c: c["state"].mT),
        ("r", lambda c: c["r"][..., :64]),
        ("r", lambda c: c["r"][:1]),
        ("w", lambda c: c["w"].float()),
        ("b", lambda c: c["b"][:, :1]),
        ("out", lambda c: c["v"]),
        ("state_indices", lambda c: torch.arange(2)),
        ("kernel", lambda c: "fast"),
    ],
)
def test_bad_arguments_leave_the_state_alone(device, name, change):
    state = torch.randn(2, 2, 64, 64, device=device)
    call = dict(zip("rwkvab", model_like_inputs((2, 3), 2, FP16, device), strict=True), state=state)
    before = state.clone()
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*accepted"):
        ck.rwkv7_wkv(**call | {name: change(call)})
    assert torch.equal(state, before)
