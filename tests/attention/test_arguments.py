"""Bad arguments are refused by name, before anything is written."""

import pytest
import torch

import cute_kernels as ck
from tests.attention.problems import (
    FP8,
    as_append,
    make_beam_problem,
    make_problem,
    op_for,
    rope_table,
    same_bits,
)
from tests.calls import cloned, tensors_of


def misaligned(cache):
    return cache.new_empty(cache.numel() + 1)[1:].view(cache.shape)


COMMON = [
    ("k_cache", lambda p: p["k_cache"].half()),
    ("k_cache", lambda p: p["k_cache"][..., :64]),
    ("k_cache", lambda p: misaligned(p["k_cache"])),
    ("v_cache", lambda p: p["v_cache"][:-1]),
    ("v_cache", lambda p: p["v_cache"].view(torch.int8)),
    ("v_cache", lambda p: p["v_cache"].new_empty(*p["v_cache"].shape, 2)[..., 0]),
    ("page_table", lambda p: p["page_table"].long()),
    ("page_table", lambda p: p["page_table"][:1]),
    ("seq_lens", lambda p: p["seq_lens"].tolist()),
    ("seq_lens", lambda p: p["seq_lens"].to("meta")),
    ("softmax_scale", lambda p: float("nan")),
    ("k_scale", lambda p: p["seq_lens"].flatten()[:1].double()),
    ("v_scale", lambda p: p["seq_lens"].float()),
    ("out_scale", lambda p: 0.0),
    ("window_size", lambda p: 0),
    ("window_size", lambda p: 8.0),
    ("sinks", lambda p: p["seq_lens"].float()),
    ("softcap", lambda p: -1.0),
    ("kv_layout", lambda p: "nhd"),
    ("out", lambda p: p["out"].float()),
    ("out", lambda p: p["out"][:1].expand_as(p["out"])),
    ("out", lambda p: p["k_cache"].flatten()[: p["out"].numel()].view(p["out"].shape)),
    ("out_dtype", lambda p: FP8),
    ("split_size", lambda p: 300),
    ("workspace", lambda p: p["seq_lens"]),
    ("return_lse", lambda p: 1),
    ("enable_pdl", lambda p: "on"),
    ("kernel", lambda p: "fastest"),
]
BUILDERS = {
    "decode": lambda backend: make_problem(backend, [70, 9]),
    "drafts": lambda backend: make_problem(backend, [70, 9], drafts=3),
    "ragged": lambda backend: make_problem(backend, [70, 9], drafts=[1, 2]),
    "append": lambda backend: as_append(make_problem(backend, [70, 9])),
    "beams": lambda backend: make_beam_problem(backend, [70, 9], 2),
}
CASES = [
    *((mode, *case) for mode in ("decode", "append") for case in COMMON),
    ("decode", "q", lambda p: p["q"].float()),
    ("decode", "q", lambda p: p["q"][:, :3]),
    ("decode", "out", lambda p: p["q"]),
    ("decode", "max_seqlen_q", lambda p: 4),
    ("decode", "draft_mask", lambda p: p["page_table"]),
    ("drafts", "q", lambda p: p["q"].repeat(1, 22, 1, 1)),
    ("drafts", "draft_mask", lambda p: p["page_table"]),
    ("ragged", "max_seqlen_q", lambda p: None),
    ("ragged", "cu_seqlens_q", lambda p: p["cu_seqlens_q"][:-1]),
    ("append", "qkv", lambda p: p["qkv"][:, :4]),
    ("append", "k_scale", lambda p: 0.0),
    ("append", "v_cache", lambda p: p["k_cache"]),
    ("append", "rope_style", lambda p: "llama"),
    ("append", "rope_cos_sin", lambda p: rope_table(9, 256, "cpu").to(p["qkv"].device)),
    ("append", "positions", lambda p: p["seq_lens"]),
    ("beams", "q", lambda p: p["q"].repeat(1, 9, 1, 1)),
    ("beams", "page_table", lambda p: p["page_table"][:, 0]),
    ("beams", "cache_indirection", lambda p: p["cache_indirection"].long()),
    ("beams", "context_lens", lambda p: p["seq_lens"][:1]),
]


@pytest.mark.parametrize(("mode", "name", "change"), CASES)
def test_refused_before_anything_is_written(device, mode, name, change):
    problem = BUILDERS[mode]("cpu" if device == "cpu" else "any") | {"kernel": None}
    rows = problem["qkv"][:, :16] if mode == "append" else problem["q"]
    problem["out"] = torch.full_like(rows, 7.0)
    before = cloned(problem)
    with pytest.raises((TypeError, ValueError), match=rf"(?=.*\b{name}\b).*accepted"):
        op_for(problem)(**problem | {name: change(problem)})
    assert all(same_bits(value, before[key]) for key, value in tensors_of(problem).items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 24}, "head size is 24"),
        ({"head_dim": 272}, "272"),
        ({"page_size": 48}, "is 48"),
    ],
)
def test_unsupported_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        ck.xqa_decode(**make_problem("cpu", [70], **options))
