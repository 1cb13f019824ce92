"""The operators inside a program: host time, a chain under PDL, and a whole model."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

import cute_kernels as ck
from perf.attention import (
    BF16,
    FP8,
    Inputs,
    Shape,
    flashinfer_xqa,
    for_append,
    make_inputs,
    random_tensor,
)
from perf.case import OURS, Case, Contender, Entry, Times
from perf.floor import floor
from perf.rmsnorm import FLASHINFER, QUACK, plain_norm
from perf.timing import MIN_CALLS, REPLAYS, time_host

SUITES_WITHOUT_FLOOR = ("host", "model")
PDL_OFF, STOCK, OURS_FP8 = "PDL off", "stock SDPA", "ours, FP8 cache"
MODEL_BATCH, MODEL_TOKENS = 8, 8192


def _host_norm() -> Iterator[Entry]:
    x, weight = random_tensor(1, 4096), random_tensor(4096)

    def contender(name: str) -> Contender:
        return Contender([functools.partial(plain_norm(name), x, weight)], timer=time_host)

    for name in (OURS, FLASHINFER, QUACK):
        yield name, functools.partial(contender, name)


def _host_decode() -> Iterator[Entry]:
    shape = Shape((64,))
    sets = make_inputs(shape, read_bytes=10**9)
    yield OURS, lambda: Contender([functools.partial(ck.xqa_decode, **sets[0])], timer=time_host)
    yield FLASHINFER, lambda: dataclasses.replace(flashinfer_xqa(shape, sets), timer=time_host)


def _chain_case(batch: int, length: int) -> Case:
    shape = Shape((length,) * batch)

    def contender(sets: list[Inputs], enable_pdl: bool) -> Contender:
        def layer(inputs: Inputs, residual: torch.Tensor, weight: torch.Tensor) -> None:
            ck.fused_add_rms_norm(inputs["qkv"].flatten(1), residual, weight, enable_pdl=enable_pdl)
            ck.xqa_append_decode(**inputs, enable_pdl=enable_pdl)

        width = sets[0]["qkv"][0].numel()
        return Contender(
            [
                functools.partial(layer, s, random_tensor(batch, width), random_tensor(width))
                for s in sets
            ]
        )

    def contenders() -> Iterator[Entry]:
        yield floor(shape.nbytes)
        sets = for_append(shape, make_inputs(shape))
        yield OURS, lambda: contender(sets, True)
        yield PDL_OFF, lambda: contender(sets, False)

    return Case("chain", f"{batch} × {length:,}", contenders, lambda times: None)


def _decode_step(name: str) -> Contender:
    """Four layers of Llama 3 8B's shape with random weights, after a real prefill."""
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

    from cute_kernels.integrations.transformers import enable

    capacity = MODEL_TOKENS + MIN_CALLS * (REPLAYS + 3)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}
    config = LlamaConfig(**sizes, num_key_value_heads=8, max_position_embeddings=capacity)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=BF16).eval().requires_grad_(False)
    if name == STOCK:
        cache = StaticCache(config=config, max_cache_len=capacity)
    else:
        cache = DynamicCache()
        enable(model, cache_dtype=FP8 if name == OURS_FP8 else None, max_tokens=capacity)
    tokens = torch.randint(config.vocab_size, (MODEL_BATCH, MODEL_TOKENS), device="cuda")
    model(tokens, None, None, cache, logits_to_keep=1)
    token, position = tokens[:, :1].clone(), torch.full_like(tokens[:, :1], MODEL_TOKENS - 1)
    return Contender(
        [lambda: token.copy_(model(token, None, position.add_(1), cache).logits.argmax(-1))]
    )


def _model() -> Iterator[Entry]:
    for name in (OURS, OURS_FP8, STOCK):
        yield name, functools.partial(_decode_step, name)


def _host_norm_target(times: Times) -> float | None:
    return min((0.7 * times[peer] for peer in (FLASHINFER, QUACK) if peer in times), default=None)


CASES = [
    Case("host", "rms_norm", _host_norm, _host_norm_target),
    Case("host", "xqa_decode", _host_decode, lambda times: None),
    *(_chain_case(*shape) for shape in ((1, 4096), (8, 2048), (64, 4096))),
    Case("model", f"one token, {MODEL_BATCH} × {MODEL_TOKENS:,}", _model, lambda times: None),
]
