"""One small call for each operator, for the promises that all of them make."""

import torch

import cute_kernels as ck
from perf.wkv import model_like_inputs
from tests.attention.problems import (
    BF16,
    as_append,
    make_beam_problem,
    make_mla_problem,
    make_problem,
    rope_table,
)


def _attention(make, **options):
    def build(device, batch):
        backend = "cpu" if device == "cpu" else "any"
        problem = make(backend, [700, 33, 64, 5, 90][:batch], **options)
        return problem | {"kernel": None, "return_lse": True}

    return build


def _append(backend, lengths, **options):
    table = rope_table(700, 64, backend)
    return as_append(make_problem(backend, lengths, rope_cos_sin=table, **options))


def _norm(device, batch):
    x, weight = torch.randn(batch, 512, device=device), torch.randn(512, device=device)
    return dict(
        x=x.to(BF16), weight=weight.to(BF16), out_scale=torch.full((1,), 2.0, device=device)
    )


def _fused_norm(device, batch):
    return _norm(device, batch) | {"residual": torch.randn(batch, 512, device=device)}


def _routing(device, batch):
    tensors = dict(
        logits=torch.randn(batch, 256, device=device), bias=torch.rand(256, device=device)
    )
    return tensors | dict(n_group=8, topk_group=4, topk=8, routed_scaling_factor=2.5)


def _gather(device, batch):
    ids, parents = torch.randint(4, (2, batch, 4, 90), dtype=torch.int32, device=device)
    return dict(
        output_ids=ids.clone(),
        parent_ids=parents.clone(),
        sequence_lengths=ids[..., 0] + 80,
        end_ids=ids[:, 0, 0] + 9,
        cum_log_probs=-torch.rand(batch, 4, device=device),
    )


def _wkv(device, batch):
    inputs = dict(zip("rwkvab", model_like_inputs((batch, 6), 2, BF16, device), strict=True))
    return inputs | {"state": torch.randn(batch, 2, 64, 64, device=device)}


def _merge(device, batch):
    outs = torch.randn(3, batch, 4, 64, device=device).to(BF16)
    return dict(outs=outs, lses=torch.randn(3, batch, 4, device=device))


# Caches are 16-bit, because torch's own checks cannot compare FP8 tensors.
_BUILDERS = {
    "xqa_decode": _attention(make_problem, cache_dtype=BF16),
    "xqa_append_decode": _attention(_append, cache_dtype=BF16),
    "xqa_beam_decode": _attention(make_beam_problem, beams=2, cache_dtype=BF16),
    "mla_decode": _attention(make_mla_problem, heads=64),
    "rms_norm": _norm,
    "fused_add_rms_norm": _fused_norm,
    "noaux_tc": _routing,
    "gather_tree": _gather,
    "rwkv7_wkv": _wkv,
    "merge_attention": _merge,
}
NAMES = list(_BUILDERS)


def example(name, device, batch=3):
    """The operator, and its keyword arguments with no NaN in them."""
    call = _BUILDERS[name](device, batch)
    for value in tensors_of(call).values():
        if value.is_floating_point():
            value.nan_to_num_()
    return getattr(ck, name), call


def tensors_of(call):
    return {name: value for name, value in call.items() if isinstance(value, torch.Tensor)}


def cloned(call):
    return call | {name: value.clone() for name, value in tensors_of(call).items()}


def as_list(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def effects(op, call):
    """What a call returns, and its arguments afterwards."""
    return [*as_list(op(**call)), *tensors_of(call).values()]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
