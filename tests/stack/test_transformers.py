import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from cute_kernels.integrations.transformers import enable
from perf.case import relative_error
from tests.attention.problems import FP8, FP16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm_generates_the_same_greedy_text():
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=FP16)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    prompts = ["The capital of France is", "Here are the first ten prime numbers, in order: 2, 3,"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    result = enable(model).generate(**inputs, max_new_tokens=24, do_sample=False)
    assert tokenizer.batch_decode(result) == tokenizer.batch_decode(expected)
    assert "Paris" in tokenizer.decode(result[0])


def tiny(model_type, **options):
    sizes = dict(vocab_size=500, hidden_size=256, intermediate_size=256, num_hidden_layers=2)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64, pad_token_id=0)
    config = AutoConfig.for_model(model_type, initializer_range=0.05, **sizes | heads | options)
    return AutoModelForCausalLM.from_config(config, dtype=FP16).eval().requires_grad_(False)


def forced_logits(model, tokens, mask, steps):
    """Feed `tokens` in pieces of the given sizes, and keep each piece's last logits."""
    cache, logits, done = DynamicCache(), [], 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for size in steps:
        piece = slice(done, done + size)
        done += size
        logits.append(
            model(tokens[:, piece], mask[:, :done], positions[:, piece], cache).logits[:, -1]
        )
    return torch.stack(logits)


@pytest.mark.parametrize(
    ("model_type", "options", "cache_dtype", "limit"),
    [
        ("llama", {}, None, 0.005),
        ("llama", {}, FP8, 0.08),
        ("mistral", {"sliding_window": 16}, None, 0.005),
        ("qwen2", {}, None, 0.005),
        ("qwen3", {}, None, 0.005),
    ],
)
def test_logits_match_for_unequal_prompts(device, model_type, options, cache_dtype, limit):
    stock = tiny(model_type, **options).to(device)
    steps = [20, 1, 1, 38, *[1] * 8]  # a second prefill, and a cache that has to grow
    tokens = torch.randint(500, (3, sum(steps)), device=device)
    mask = (torch.arange(sum(steps)) >= torch.tensor([[0], [7], [19]])).long().to(device)
    ours = forced_logits(enable(copy.deepcopy(stock), cache_dtype=cache_dtype), tokens, mask, steps)
    assert relative_error(ours, forced_logits(stock, tokens, mask, steps)) < limit


def test_beam_search_and_prompt_lookup_generate_the_same_tokens():
    stock = tiny("llama")
    ours, prompt = enable(enable(copy.deepcopy(stock))), torch.tensor([[5, 6, 7, 5, 6, 7, 5]])
    for options in ({"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}):
        results = [
            m.generate(prompt, max_new_tokens=6, do_sample=False, **options) for m in (ours, stock)
        ]
        assert torch.equal(*results)


@pytest.mark.gpu
def test_our_kernels_run():
    model = enable(tiny("llama").cuda(), cache_dtype=FP8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model.generate(
            torch.ones(2, 9, dtype=torch.long, device="cuda"), min_new_tokens=4, max_new_tokens=4
        )
    launched = [event.name for event in profile.events()]
    assert sum("kernel_cutlass_attention" in name for name in launched) == 2 * 3
    assert sum("kernel_cutlass_rms_norm" in name for name in launched) == 5 * 4


def test_a_model_that_cannot_be_served_is_refused_by_name():
    with pytest.raises(ValueError, match="Gemma2ForCausalLM's model type is 'gemma2'"):
        enable(tiny("gemma2"))
    with pytest.raises(TypeError, match=r"LlamaForCausalLM's dtype is torch\.float32"):
        enable(tiny("llama").float())
    with pytest.raises(ValueError, match="LlamaForCausalLM's head size is 24"):
        enable(tiny("llama", head_dim=24), cache_dtype=FP8)
