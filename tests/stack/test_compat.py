import inspect

import pytest
import torch

import cute_kernels as ck
from cute_kernels import compat
from perf.case import relative_error
from tests.attention.problems import BF16, FP8, make_mla_problem, make_problem, same_bits
from tests.calls import assert_identical, cloned, example
from tests.operators.test_gather_tree import EXAMPLE, POOL


def decode_problem(device, **options):
    """With no NaN and no garbage pages, which FlashInfer does not allow."""
    problem = make_problem("cpu" if device == "cpu" else "any", [700, 33], **options) | {
        "kernel": None
    }
    for name in ("k_cache", "v_cache"):
        problem[name] = problem[name].float().nan_to_num().to(problem[name].dtype)
    problem["page_table"].clamp_(0, len(problem["k_cache"]) - 1)
    return problem


def scratch(device):
    return torch.zeros(256 << 20 if device == "cuda" else 0, dtype=torch.uint8, device=device)


def call_xqa(library, problem, out_dtype=BF16, **options):
    q, device = problem["q"][:, None], problem["q"].device.type
    out = torch.empty_like(q, dtype=out_dtype)
    lengths = problem["seq_lens"][:, None].view(torch.uint32)
    paged = problem["k_cache"], problem["v_cache"], problem["page_table"], lengths
    library.xqa(
        q, *paged, out, scratch(device), scratch(device).view(torch.uint32), 2, 64, **options
    )
    return out[:, 0]


def call_batch_decode(function, problem, **options):
    caches = torch.stack([problem[name].float() for name in ("k_cache", "v_cache")], 1)
    tables = problem["page_table"], problem["seq_lens"]
    q, cache = problem["q"].flatten(0, -3), caches.to(problem["k_cache"].dtype)
    return function(q, cache, scratch(q.device.type), *tables, 700, **options)


@pytest.mark.parametrize("cache_dtype", [FP8, BF16])
def test_xqas_conventions(device, cache_dtype):
    problem, sinks = (
        decode_problem(device, cache_dtype=cache_dtype, drafts=3),
        torch.randn(2, 8, device=device),
    )
    mask = ck.pack_draft_mask(torch.rand(2, 3, 3, device=device) < 0.6)
    theirs = dict(q_scale=2.0, kv_scale=0.5, sliding_win_size=20, rcp_out_scale=8.0, q_seq_len=3)
    out = call_xqa(
        compat.flashinfer, problem, FP8, sinks=sinks, mask=mask.view(torch.uint16), **theirs
    )
    scale = 0.5 if cache_dtype == FP8 else 1.0
    ours = dict(
        softmax_scale=2 * 128**-0.5, k_scale=scale, v_scale=scale, window_size=20, out_scale=1 / 8
    )
    assert same_bits(
        out, ck.xqa_decode(**problem, **ours, sinks=sinks.flatten(), draft_mask=mask, out_dtype=FP8)
    )


def test_batch_decodes_conventions(device):
    problem = decode_problem(device, cache_dtype=BF16, drafts=[2, 1])
    theirs = dict(bmm1_scale=0.125, bmm2_scale=3.0, o_scale=7.0, window_left=9, q_len_per_req=2)
    function = compat.flashinfer.xqa_batch_decode_with_kv_cache
    out = call_batch_decode(function, problem, q_cu_seq_lens=problem["cu_seqlens_q"], **theirs)
    assert same_bits(
        out, ck.xqa_decode(**problem, softmax_scale=0.125, v_scale=3.0, window_size=10)
    )
    with pytest.raises(ValueError, match="NVFP4"):
        call_batch_decode(function, problem, kv_cache_sf=out)


def test_xqa_mlas_conventions(device):
    problem = make_mla_problem(
        device, [70], 8, FP8, FP8, softmax_scale=1.0, q_scale=0.1, kv_scale=0.5
    ) | {"kernel": None}
    rows = problem["kv_cache"].flatten(0, 1)
    out = torch.empty(1, 1, 8, 512, dtype=BF16, device=device)
    rest = problem["page_table"], problem["seq_lens"][:, None], out, None, None, 64, 0.1, 0.5
    compat.flashinfer.xqa_mla(problem["q"][:, None], rows, rows, *rest)
    assert same_bits(out[:, 0], ck.mla_decode(**problem))
    with pytest.raises(ValueError, match="v_cache"):
        compat.flashinfer.xqa_mla(problem["q"][:, None], rows, rows.clone(), *rest)


def test_the_norms(device):
    x, residual = torch.randn(2, 5, 256, device=device).to(BF16)
    weight, out = x[0].clone(), torch.empty_like(x)
    assert compat.colossalai.rms_layernorm(out, x, weight, 0.1) is None
    assert_identical(
        [out, compat.flashinfer.rmsnorm(x, weight, 0.1)], [ck.rms_norm(x, weight, 0.1)] * 2
    )
    for fused in (compat.colossalai.fused_add_rms_layernorm, compat.flashinfer.fused_add_rmsnorm):
        buffers = [x.clone(), residual.clone()]
        assert fused(*buffers, weight, 0.1) is None
        assert_identical(buffers, [ck.rms_norm(x + residual, weight, 0.1), x + residual])


def test_registered_routing_and_wkv_ops(device):
    compat.register_torch_ops()
    compat.register_torch_ops()
    _, call = example("noaux_tc", device)
    call["logits"] = call["logits"].to(BF16)
    assert_identical(
        torch.ops.trtllm.noaux_tc_op(*call.values()), ck.noaux_tc(**call, out_dtype=BF16)
    )
    _, call = example("rwkv7_wkv", device)
    kernels = dict(forward=None, forward_seq="long", forward_small="step", forward_block="short")
    for entry, kernel in kernels.items():
        flat, expected, y = cloned(call), cloned(call), torch.empty_like(call["r"])
        buffers = [flat[name].flatten() for name in ("state", *"rwkvab")]
        getattr(torch.ops.rwkv7_wkv_fp32_v2, entry)(3, 6, 128, 2, *buffers, y)
        assert_identical(
            [y, flat["state"]], [ck.rwkv7_wkv(**expected, kernel=kernel), expected["state"]]
        )


def test_registered_gather_tree_takes_flat_buffers_and_sorts_in_place(device):
    compat.register_torch_ops()
    flat = {name: value.to(device).flatten().clone() for name, value in EXAMPLE.items()}
    pool = [part.to(device).flatten().repeat(4) for part in POOL[:4]]
    ids = torch.ops.tensorrt_llm.gather_tree(
        flat["sequence_lengths"], flat["output_ids"], flat["parent_ids"], flat["end_ids"].repeat(2),
        flat["input_lengths"], flat["cum_log_probs"], *pool, None, None, POOL.num_beams.to(device),
        POOL.is_done.to(device), None, torch.tensor([1.0, 5.0]), 1, 2, 6, True,
    )  # fmt: skip
    assert ids.tolist() == [[[5, 6, 11, 20, 31, 9], [5, 6, 12, 9, 9, 9]]]
    assert flat["sequence_lengths"].tolist() == [5, 3] and flat["cum_log_probs"].tolist() == [
        -1.5,
        -2,
    ]


@pytest.fixture
def flashinfer():
    return pytest.importorskip("flashinfer")


def their_function(flashinfer, name):
    modules = (flashinfer, flashinfer.decode, flashinfer.fused_moe)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", compat.flashinfer.__all__)
def test_signatures_are_flashinfers(flashinfer, name):
    def shape(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert shape(getattr(compat.flashinfer, name)) == shape(their_function(flashinfer, name))


@pytest.mark.hopper
@pytest.mark.parametrize(("cache_dtype", "limit"), [(FP8, 0.08), (BF16, 0.01)])
def test_attention_agrees_with_flashinfer(flashinfer, cache_dtype, limit):
    """Its FP8 kernel is itself several percent from the exact result."""
    problem = decode_problem("cuda", cache_dtype=cache_dtype)
    options = dict(q_scale=1.5, kv_scale=0.5, sinks=torch.randn(2, 8, device="cuda"))
    assert (
        relative_error(*(call_xqa(x, problem, **options) for x in (compat.flashinfer, flashinfer)))
        < limit
    )
    if cache_dtype == FP8:
        problem = decode_problem("cuda", drafts=4)
        mask = ck.pack_draft_mask(torch.ones(2, 4, 4, device="cuda").tril().bool()).view(
            torch.uint16
        )
        options = dict(bmm1_scale=0.05, bmm2_scale=2.0, q_len_per_req=4, mask=mask)
        functions = compat.flashinfer, flashinfer.decode
        ours, theirs = (
            call_batch_decode(x.xqa_batch_decode_with_kv_cache, problem, **options)
            for x in functions
        )
        assert ours.shape == theirs.shape and relative_error(ours, theirs) < limit


@pytest.mark.hopper
def test_norms_and_routing_agree_with_flashinfer(flashinfer):
    x, residual = torch.randn(2, 5, 4096, device="cuda").to(BF16)
    weight, routing, results = x[0].clone(), example("noaux_tc", "cuda", 200)[1], []
    for find in (lambda n: getattr(compat.flashinfer, n), lambda n: their_function(flashinfer, n)):
        buffers, weights = [x.clone(), residual.clone()], torch.empty(200, 8, device="cuda")
        ids = weights.int()
        find("fused_add_rmsnorm")(*buffers, weight)
        find("fused_topk_deepseek")(*routing.values(), weights, ids)
        dense = torch.zeros(200, 256, device="cuda").scatter(1, ids.long(), weights)
        results.append([find("rmsnorm")(x, weight), *buffers, dense])
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours, theirs) < 0.005


@pytest.mark.gpu
def test_wkv_agrees_with_flash_linear_attention():
    from perf.wkv import as_fla

    fla = pytest.importorskip("fla.ops.rwkv7")
    _, call = example("rwkv7_wkv", "cuda")
    call = {name: value.float() for name, value in call.items()}
    y, state = fla.fused_recurrent_rwkv7(**as_fla(call["state"], *(call[n] for n in "rwkvab")))
    assert (
        relative_error(ck.rwkv7_wkv(**call), y) < 1e-4
        and relative_error(call["state"], state.mT) < 1e-4
    )
