import pytest
import torch


def pytest_runtest_setup(item):
    needs = {mark.name for mark in item.iter_markers()}
    if needs & {"gpu", "hopper"} and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if "hopper" in needs and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an SM90 GPU")


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # the workers share one GPU


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def small_llama():
    """Randomly initialised, since a GPU machine may have no network."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=500,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.08,
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False)
