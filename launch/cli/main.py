"""LLM-inference kernels in the CuTe DSL."""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
from pathlib import Path

import torch

import cute_kernels as ck
from cute_kernels.launch.arch import ARCHS, Arch
from cute_kernels.launch.cache import KernelConfig, cache_directory, cached_object, dsl_version
from cute_kernels.launch.cli.demo import run_demo
from cute_kernels.launch.cli.model_calls import DTYPES, Serving, model_calls, read_config
from cute_kernels.launch.explain import resolve

_EXAMPLE_MODELS = {
    "Llama 3 70B": {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8},
    "DeepSeek-V3": {
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    },
}


def _info(arguments: argparse.Namespace) -> None:
    print(f"cute-kernels {ck.__version__}, CuTe DSL {dsl_version()}, torch {torch.__version__}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(
            f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
        )
    if not torch.cuda.is_available():
        print("GPU: none. CPU tensors run the PyTorch reference.")
    entries = list(cache_directory().glob("*.o"))
    size = sum(entry.stat().st_size for entry in entries) / 1e6
    print(f"Cache: {cache_directory()}, {len(entries)} kernels, {size:.1f} MB")
    arch = arguments.arch or (None if torch.cuda.is_available() else "sm_90")
    for model, config in _EXAMPLE_MODELS.items():
        op, args, kwargs = model_calls(config, Serving(cache="fp8"))[0]
        print(f"{op} for {model}, FP8 cache:", ck.explain(op, *args, arch=arch, **kwargs))


def _compile(config: KernelConfig, arch: Arch) -> str:
    cached_object(config, arch, must_store=True)
    return f"{config.label} for {arch.name}"


def _precompile(arguments: argparse.Namespace) -> None:
    serving = Serving(*(getattr(arguments, field) for field in Serving._fields))
    calls = model_calls(read_config(arguments.config), serving)
    resolved = [resolve(op, *a, arch=arch, **k) for arch in arguments.arch for op, a, k in calls]
    jobs = dict.fromkeys((selection.config, arch) for selection, arch, _ in resolved)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(min(arguments.jobs, len(jobs)), context) as pool:
        futures = [pool.submit(_compile, *job) for job in jobs]
        for number, future in enumerate(concurrent.futures.as_completed(futures), 1):
            print(f"[{number}/{len(jobs)}] {future.result()}", flush=True)
    print(f"{len(jobs)} kernels are in {cache_directory()}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cute-kernels", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    demo = commands.add_parser("demo", help="run a paged FP8 decode")
    demo.set_defaults(run=lambda arguments: run_demo())
    info = commands.add_parser("info", help="show the GPU, versions, cache and what dispatch picks")
    info.add_argument("--arch", choices=ARCHS, help="default: this machine's GPU, or else sm_90")
    info.set_defaults(run=_info)

    command = commands.add_parser("precompile", help="compile a model's kernels; needs no GPU")
    command.add_argument("config", type=Path, help="a model's config.json, or its folder")
    command.add_argument("--arch", choices=ARCHS, required=True, action="append", help="repeatable")
    command.add_argument("--dtype", choices=DTYPES, help="default: the config's")
    command.add_argument(
        "--cache", choices=("model", "fp8", "both"), default="both", help="KV dtype"
    )
    command.add_argument("--page-size", type=_positive, default=64, metavar="N")
    command.add_argument("--tensor-parallel", type=_positive, default=1, metavar="N")
    command.add_argument(
        "--drafts", type=_positive, default=1, metavar="N", help="tokens a request"
    )
    command.add_argument("--jobs", type=_positive, default=os.cpu_count() or 1, metavar="N")
    command.set_defaults(run=_precompile)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, TypeError, OSError) as error:
        print(f"cute-kernels: {error}", file=sys.stderr)
        return 1
    return 0
