"""Switches a loaded Llama-family model to our RMSNorm and to XQA decode. Prefill stays on SDPA."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import cute_kernels as ck
from cute_kernels.integrations._paged_cache import PagedLayer, Sequences
from cute_kernels.launch.attention.checks import check_head_size
from cute_kernels.launch.checks import FP8, HALF_DTYPES, check_dtype, check_integer, refuse

__all__ = ["enable"]

_NAME = "cute_kernels"
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def enable(model: Any, *, cache_dtype: torch.dtype | None = None, max_tokens: int = 0) -> Any:
    """Switch `model` in place, and return it.

    `cache_dtype` is the model's dtype or `torch.float8_e4m3fn`. The cache grows as needed; a CUDA
    graph cannot grow it, so give `max_tokens`, the most that a request will hold.
    """
    _check_model(model, cache_dtype)
    check_integer("max_tokens", max_tokens, 0)
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.set_attn_implementation(_NAME)
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = functools.partial(_rms_norm, module)
    decoder = model.base_model
    if not hasattr(decoder, "_paged_cache_options"):
        decoder.register_forward_pre_hook(_start_step, with_kwargs=True)
    decoder._paged_cache_options = (cache_dtype, max_tokens)
    return model


def _check_model(model: Any, cache_dtype: torch.dtype | None) -> None:
    name, model_type = (
        type(model).__name__,
        getattr(getattr(model, "config", None), "model_type", None),
    )
    if model_type not in _MODEL_TYPES:
        refuse(f"{name}'s model type", repr(model_type), ", ".join(_MODEL_TYPES))
    check_dtype(f"{name}'s dtype", model.dtype, HALF_DTYPES)
    check_dtype("cache_dtype", cache_dtype or model.dtype, (model.dtype, FP8))
    head_dim = model.base_model.layers[0].self_attn.head_dim
    check_head_size(f"{name}'s head size", head_dim, cache_dtype or model.dtype)
    if len({parameter.device for parameter in model.parameters()}) > 1:
        refuse(name, "spread over several devices", "a model on one device")


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    return ck.rms_norm(hidden_states, module.weight, module.variance_epsilon)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    layer = getattr(k, "paged_layer", None)
    if layer is None:
        return sdpa_attention_forward(module, q, k, v, mask, **kwargs)
    options = {"softmax_scale": kwargs.get("scaling"), "window_size": kwargs.get("sliding_window")}
    return layer.attend(q, k, v, **options)[:, None], None


@functools.cache
def _parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _paged(decoder: Any, cache: Any) -> Sequences:
    """Turn the empty cache that `generate` made into a paged one."""
    if not (cache.layers and isinstance(cache.layers[0], PagedLayer)):
        if type(cache) is not DynamicCache or cache.get_seq_length() > 0:
            came = f"a {type(cache).__name__} with {int(cache.get_seq_length())} tokens"
            refuse("the cache", came, "an empty DynamicCache, or one that this model filled")
        sequences = Sequences(*decoder._paged_cache_options)
        cache.layers = [PagedLayer(sequences, leads=i == 0) for i in range(len(decoder.layers))]
    return cache.layers[0].sequences


def _start_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = _parameter_names(type(decoder).forward)
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    # Releases of transformers differ in what they call it.
    keyword = "cache" if "cache" in names and "past_key_values" not in kwargs else "past_key_values"
    use_cache = decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    tokens = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if tokens is None or (kwargs.get(keyword) is None and not use_cache):
        return None
    if kwargs.get(keyword) is None:
        kwargs[keyword] = DynamicCache(config=decoder.config)
    mask = kwargs.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", None) != 2:
        refuse("attention_mask", "not a 2-D tensor", "None, or [batch, tokens] with 0 for padding")
    sequences = _paged(decoder, kwargs[keyword])
    sequences.start_step(tokens.shape[0], tokens.shape[1], mask, tokens.device)
    if sequences.decoding:
        kwargs["attention_mask"] = None  # the cache holds no padding
    return (), kwargs
