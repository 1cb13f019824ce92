import itertools
import random

import pytest
import torch

import cute_kernels as ck
from cute_kernels.launch.explain import make_call
from cute_kernels.reference.routing import route

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
DEEPSEEK = (256, 8, 4, 8, 2.5)
MODELS = [DEEPSEEK, (384, 1, 1, 8, 2.827), (160, 1, 1, 8, 2.5), (512, 1, 1, 22, 5.0)]
EXTREMES = [(2, 1, 1, 2, 1.0), (1024, 32, 32, 32, 1.0), (1020, 17, 1, 32, 1.0), (6, 3, 2, 3, 1.0)]


def coarse(*shape, device):
    """Values on a grid: many exact ties, and no near ties for rounding to decide."""
    return torch.randint(-6, 7, shape, device=device) / 2


def check(logits, bias, *options, **keywords):
    weights, ids = ck.noaux_tc(logits, bias, *options, **keywords)
    _, call = make_call(ck.noaux_tc, logits, bias, *options, **keywords)
    expected_weights, expected_ids = route(call)
    assert ids.dtype == torch.int32 and torch.equal(ids, expected_ids)
    rtol = 3e-6 + torch.finfo(weights.dtype).eps / 2
    torch.testing.assert_close(weights.float(), expected_weights, rtol=rtol, atol=0)


def test_the_worked_example(device):
    logits = torch.tensor([[2.0, -2, 1, 1, 0, 0, 3, -3]], device=device)
    bias = torch.tensor([0, 0, 0, 0, 0.5, 0.4, 0, 0], device=device)
    weights, ids = ck.noaux_tc(logits, bias, 4, 2, 3, 2.5)
    assert ids.tolist() == [[4, 5, 2]]
    assert weights[0].tolist() == pytest.approx([0.722102, 0.722102, 1.055797], abs=1e-6)


@pytest.mark.parametrize("model", MODELS + EXTREMES, ids=str)
def test_models_with_ties_negative_keys_and_nan(device, model):
    experts, *options = model
    bias = torch.randn(experts, device=device) - 2
    check(torch.randn(67, experts, device=device), bias, *options)
    check(torch.zeros(3, experts, device=device), bias * 0, *options, renormalize=False)
    # Of one sign, since sigmoid(x) + sigmoid(-x) would tie two groups up to rounding.
    logits = coarse(67, experts, device=device).abs()
    check(logits, bias * 0, *options)
    logits[torch.rand_like(logits) < torch.linspace(0, 1.2, 67, device=device)[:, None]] = torch.nan
    bias[::5] = torch.nan
    check(logits, bias, *options)


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_dtype_pairs(device, dtypes):
    logits, bias = torch.randn(33, 256, device=device), torch.randn(256, device=device)
    check(logits.to(dtypes[0]), bias.to(dtypes[1]), *DEEPSEEK[1:], out_dtype=dtypes[0])


def test_tiny_scores_beside_a_large_bias_keep_their_precision(device):
    logits = torch.randn(16, 256, device=device) - 18
    check(logits, 12 + torch.randperm(256, device=device) ** 2 / 1024, *DEEPSEEK[1:])


def test_infinities(device):
    logits, bias = coarse(9, 256, device=device), torch.randn(256, device=device)
    logits[:, ::7], logits[:, 1::7] = torch.inf, -torch.inf
    bias[:32], bias[3], bias[70] = -torch.inf, torch.inf, torch.inf
    check(logits, bias, *DEEPSEEK[1:])


@pytest.mark.parametrize("seed", range(10))
def test_sweep_over_shapes_and_views(device, seed):
    rng = random.Random(seed)
    groups = rng.randint(1, 32)
    size = rng.randint(2, 1024 // groups)
    kept = rng.randint(1, groups)
    topk, start, step = (
        rng.randint(1, min(32, kept * size)),
        rng.choice([0, 1]),
        rng.choice([1, 1, 2]),
    )
    for _ in range(16 if device == "cuda" else 2):
        tokens = rng.randint(0, 20)
        logits = torch.randn(tokens, groups * size * step + start, device=device)[:, start::step]
        weights = torch.full((tokens + 2, topk + 2), 7.0, device=device)
        ids = weights.int()
        out = weights[1:-1, 1:-1], ids[1:-1, 1:-1]
        check(logits, torch.randn(groups * size, device=device), groups, kept, topk, 1.5, out=out)
        for inner, guarded in zip(out, (weights, ids), strict=True):
            inner.fill_(7)
            assert (guarded == 7).all()


def test_matches_transformers(device):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=32)).requires_grad_(False).to(device)
    router.weight.normal_(std=0.3)
    router.e_score_correction_bias.uniform_(0, 0.2)
    logits, their_weights, their_ids = router(torch.randn(50, 32, device=device))
    weights, ids = ck.noaux_tc(logits, router.e_score_correction_bias, *DEEPSEEK[1:])
    dense = torch.zeros_like(logits)
    torch.testing.assert_close(
        dense.scatter(1, ids.long(), weights), dense.scatter(1, their_ids, their_weights)
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", torch.zeros(4, 2048)),
        ("logits", torch.zeros(256)),
        ("bias", torch.zeros(255)),
        ("bias", torch.zeros(256, dtype=torch.float64)),
        ("n_group", 7),
        ("n_group", 8.0),
        ("topk_group", 9),
        ("topk", 0),
        ("topk", 33),
        ("routed_scaling_factor", float("inf")),
        ("out", torch.zeros(4, 8)),
        ("out", (torch.zeros(4, 8), torch.zeros(4, 8))),
        ("out_dtype", torch.int8),
    ],
)
def test_bad_arguments(name, value):
    call = dict(logits=torch.zeros(4, 256), bias=torch.zeros(256), n_group=8, topk_group=4, topk=8)
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*accepted"):
        ck.noaux_tc(**call | {"routed_scaling_factor": 2.5, name: value})
