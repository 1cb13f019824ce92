import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from cute_kernels.launch.cli.main import main
from cute_kernels.launch.cli.model_calls import Serving, model_calls
from cute_kernels.launch.explain import resolve

ROOT = Path(__file__).parents[2]
LLAMA = dict(hidden_size=256, num_attention_heads=4, num_key_value_heads=2, torch_dtype="float16")
DEEPSEEK = dict(
    hidden_size=7168, num_attention_heads=128, kv_lora_rank=512, qk_rope_head_dim=64,
    q_lora_rank=1536, n_routed_experts=256, n_group=8, topk_group=4, num_experts_per_tok=8,
)  # fmt: skip
GENERATE = """
import torch
from cute_kernels.integrations.transformers import enable
from tests.stack.test_transformers import tiny
model = enable(tiny("llama").cuda(), cache_dtype=torch.float8_e4m3fn)
prompts = torch.ones(3, 9, dtype=torch.long, device="cuda")
model.generate(prompts, min_new_tokens=4, max_new_tokens=4)
"""


def python(*arguments, cwd=ROOT, **environment):
    options = dict(cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    done = subprocess.run([sys.executable, *map(str, arguments)], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_cache_filled_without_a_gpu_serves_a_model_with_no_jit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    arch = (
        "sm_{}{}".format(*torch.cuda.get_device_capability())
        if torch.cuda.is_available()
        else "sm_90"
    )
    command = ["-m", "cute_kernels", "precompile", tmp_path, "--arch", arch, "--cache", "fp8"]
    output = python(
        *command, CUDA_VISIBLE_DEVICES="", CUTE_KERNELS_CACHE_DIR=str(tmp_path / "made")
    )
    assert "[6/6]" in output
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    again = ["-c", GENERATE] if torch.cuda.is_available() else command
    python(*again, CUTE_KERNELS_NO_JIT="1", CUTE_KERNELS_CACHE_DIR=str(moved))


@pytest.mark.parametrize(
    ("config", "operators"),
    [
        (DEEPSEEK, {"mla_decode", "rms_norm", "fused_add_rms_norm", "noaux_tc"}),
        ({"model_type": "rwkv7", "hidden_size": 2048}, {"rwkv7_wkv"}),
    ],
)
def test_other_models_calls_are_valid(config, operators):
    calls = model_calls(config, Serving(tensor_parallel=8, drafts=2))
    assert {call.op for call in calls} == operators
    assert all(resolve(op, *args, **kwargs, arch="sm_90") for op, args, kwargs in calls)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "an object"),
        ("{}", "the field hidden_size is missing"),
        (json.dumps(LLAMA | {"num_attention_heads": "4"}), "the field num_attention_heads is '4'"),
        (json.dumps(LLAMA | {"num_key_value_heads": 3}), "the field num_key_value_heads is 3"),
        (json.dumps(LLAMA | {"head_dim": 100}), "the field head_dim is 100"),
        (json.dumps(LLAMA | {"torch_dtype": "float32"}), "the field torch_dtype is 'float32'"),
        (json.dumps(DEEPSEEK | {"kv_lora_rank": 256}), "the field kv_lora_rank is 256"),
        (json.dumps(DEEPSEEK | {"n_group": 7}), "n_group is 7"),
    ],
)
def test_a_malformed_config_names_the_field(tmp_path, capsys, text, message):
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
    assert main(["precompile", str(tmp_path / "config.json"), "--arch", "sm_90"]) == 1
    assert message in capsys.readouterr().err


def test_info(capsys):
    assert main(["info", "--arch", "sm_120"]) == 0
    output = capsys.readouterr().out
    assert "CuTe DSL 4." in output and "Cache:" in output and "sm120 on sm_120" in output


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_installed_outside_the_checkout(tmp_path, origin):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist"),
    )
    if origin == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        target = next(tmp_path.glob("*.whl"))
        names = zipfile.ZipFile(target).namelist()
        assert {"cute_kernels/py.typed", "cute_kernels/launch/cache.py"} <= set(names)
        assert all(name.startswith("cute_kernels") for name in names)
    else:
        if shutil.which("git") is None:
            pytest.skip("needs git")
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *step], check=True)
        target = f"git+{source.as_uri()}"
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        target,
    )
    outside = dict(
        cwd=tmp_path, PYTHONPATH=os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    )
    assert str(site) in python("-c", "import cute_kernels; print(cute_kernels.__file__)", **outside)
    output = python("-m", "cute_kernels", "demo", **outside)
    assert ("GB/s" if torch.cuda.is_available() else "only the reference runs") in output
