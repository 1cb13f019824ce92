"""The operator calls that serving a model makes, from its config.json, on meta tensors."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cute_kernels.launch.attention.checks import check_head_size
from cute_kernels.launch.checks import FP8, refuse

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_BATCH = 2


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Serving(NamedTuple):
    """What the config does not say."""

    dtype: str | None = None
    cache: str = "both"
    page_size: int = 64
    tensor_parallel: int = 1
    drafts: int = 1


def meta(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def read_config(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
        config = config | config["text_config"]
    if not isinstance(config, dict):
        refuse(
            str(path), f"a JSON {type(config).__name__}", "an object, as in a model's config.json"
        )
    return config


def _count(config: dict[str, Any], field: str, default: int | None = None) -> int:
    value = default if config.get(field) is None else config[field]
    if type(value) is not int or value < 1:
        refuse(
            f"the field {field}", "missing" if value is None else repr(value), "a positive integer"
        )
    return value


def _dtype(config: dict[str, Any], serving: Serving) -> torch.dtype:
    field = "dtype" if config.get("dtype") is not None else "torch_dtype"
    name = serving.dtype or config.get(field) or "bfloat16"
    if not isinstance(name, str) or name not in DTYPES:
        refuse(f"the field {field}", repr(name), "float16 or bfloat16; --dtype overrides it")
    return DTYPES[name]


def _local_heads(config: dict[str, Any], serving: Serving) -> tuple[int, int]:
    heads, ranks = _count(config, "num_attention_heads"), serving.tensor_parallel
    kv_heads = _count(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        refuse(
            "the field num_key_value_heads", kv_heads, f"a divisor of num_attention_heads, {heads}"
        )
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        refuse(
            "--tensor-parallel", ranks, f"one that shares out {heads} heads and {kv_heads} KV heads"
        )
    return heads // ranks, max(1, kv_heads // ranks)


def _attention(config: dict[str, Any], serving: Serving, dtype: torch.dtype) -> Iterator[Call]:
    heads, kv_heads = _local_heads(config, serving)
    tables = meta(_BATCH, 8), meta(_BATCH)
    leading = [(_BATCH,)] + [(_BATCH, serving.drafts)] * (serving.drafts > 1)
    caches = {"model": [dtype], "fp8": [FP8], "both": [dtype, FP8]}[serving.cache]
    if config.get("kv_lora_rank") is not None:
        for field, wanted in (("kv_lora_rank", 512), ("qk_rope_head_dim", 64)):
            if _count(config, field) != wanted:
                refuse(f"the field {field}", config[field], str(wanted))
        pairs = [(dtype, cache) for cache in caches] + [(FP8, FP8)] * (FP8 in caches)
        for rows, (q_dtype, cache_dtype) in ((rows, pair) for rows in leading for pair in pairs):
            q, cache = (
                meta(*rows, heads, 576, dtype=q_dtype),
                meta(8, serving.page_size, 576, dtype=cache_dtype),
            )
            yield Call("mla_decode", (q, cache, *tables), {"softmax_scale": 1.0})
        return

    head_dim = _count(config, "head_dim", config["hidden_size"] // config["num_attention_heads"])
    check_head_size("the field head_dim", head_dim, FP8 if FP8 in caches else dtype)
    softcap = config.get("attn_logit_softcapping")
    if softcap is not None and (type(softcap) not in (int, float) or not softcap >= 0):
        refuse("the field attn_logit_softcapping", repr(softcap), "null or a positive number")
    for cache_dtype in caches:
        paged = (*[meta(8, serving.page_size, kv_heads, head_dim, dtype=cache_dtype)] * 2, *tables)
        for rows in leading:
            yield Call(
                "xqa_decode",
                (meta(*rows, heads, head_dim, dtype=dtype), *paged),
                {"softcap": softcap},
            )
        qkv = meta(_BATCH, heads + 2 * kv_heads, head_dim, dtype=dtype)
        yield Call("xqa_append_decode", (qkv, *paged), {"softcap": softcap})
    if str(config.get("model_type")).startswith(("qwen3", "gemma3")):
        yield from _norms(head_dim, dtype, ranks=(3, 4))


def _norms(
    width: int, dtype: torch.dtype, ranks: tuple[int, ...], fused: bool = False
) -> Iterator[Call]:
    for rank in ranks:
        x, weight = meta(*[_BATCH] * (rank - 1), width, dtype=dtype), meta(width, dtype=dtype)
        yield Call("rms_norm", (x, weight), {})
        if fused:
            yield Call("fused_add_rms_norm", (x, torch.empty_like(x), weight), {})


def _router(config: dict[str, Any], dtype: torch.dtype) -> Iterator[Call]:
    experts, topk = _count(config, "n_routed_experts"), _count(config, "num_experts_per_tok")
    options = _count(config, "n_group", 1), _count(config, "topk_group", 1), topk, 1.0
    for logits_dtype in (torch.float32, dtype):
        tensors = meta(_BATCH, experts, dtype=logits_dtype), meta(experts, dtype=torch.float32)
        yield Call("noaux_tc", (*tensors, *options), {})


def _wkv(hidden: int, dtype: torch.dtype) -> Iterator[Call]:
    for batch, tokens in ((1, 1), (1, 2), (1, 64), (512, 64)):
        state = meta(batch, hidden // 64, 64, 64, dtype=torch.float32)
        yield Call("rwkv7_wkv", (state, *[meta(batch, tokens, hidden, dtype=dtype)] * 6), {})
        offsets = {"cu_seqlens": meta(batch + 1)}
        yield Call("rwkv7_wkv", (state, *[meta(batch * tokens, hidden, dtype=dtype)] * 6), offsets)


def model_calls(config: dict[str, Any], serving: Serving) -> list[Call]:
    hidden, dtype = _count(config, "hidden_size"), _dtype(config, serving)
    if config.get("model_type") == "rwkv7":
        if _count(config, "head_dim", 64) != 64:
            refuse("the field head_dim", config["head_dim"], "64")
        return list(_wkv(hidden, dtype))
    calls = [*_attention(config, serving, dtype), *_norms(hidden, dtype, ranks=(2, 3), fused=True)]
    for field in ("q_lora_rank", "kv_lora_rank"):
        if config.get(field) is not None:
            calls += _norms(_count(config, field), dtype, ranks=(2, 3))
    if config.get("n_routed_experts") is not None:
        calls += _router(config, dtype)
    return calls
