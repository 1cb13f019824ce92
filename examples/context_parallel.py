"""Context-parallel decode: each rank holds a shard of every sequence, and all get the whole result.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It uses NCCL with a GPU for each rank, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist

import cute_kernels as ck

PAGE_SIZE = 16


def local_lengths(lengths: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """Pages are dealt out to the ranks in turn."""
    rounds, rest = lengths // (ranks * PAGE_SIZE), lengths % (ranks * PAGE_SIZE)
    return rounds * PAGE_SIZE + (rest - rank * PAGE_SIZE).clamp(0, PAGE_SIZE)


def gather(local: torch.Tensor) -> torch.Tensor:
    shards = local.new_empty((dist.get_world_size(), *local.shape))
    dist.all_gather(list(shards), local)
    return shards


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank makes the same data, so that it can check the result against the unsharded one.
    torch.manual_seed(0)
    lengths = torch.tensor([1000, 5, 333], dtype=torch.int32, device=device)
    table = torch.arange(3 * 64, dtype=torch.int32, device=device).view(3, 64)
    q = torch.randn(3, 32, 128).to(device, torch.bfloat16)
    k, v = torch.randn(2, table.numel(), PAGE_SIZE, 8, 128).to(device, torch.float8_e4m3fn)

    mine = table[:, rank::ranks], local_lengths(lengths, rank, ranks)
    shard_out, shard_lse = ck.xqa_decode(q, k, v, *mine, return_lse=True)
    out, _ = ck.merge_attention(gather(shard_out), gather(shard_lse))

    whole = ck.xqa_decode(q, k, v, table, lengths).float()
    error = ((out.float() - whole).norm() / whole.norm()).item()
    print(f"rank {rank} of {ranks} on {device}: {error:.2%} from the unsharded result")
    dist.destroy_process_group()
    if not error < 0.006:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
