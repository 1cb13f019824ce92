"""XQA on shapes away from the tuned ones, against the floor alone. A cliff shows here."""

from collections.abc import Iterator

import cute_kernels as ck
from perf.attention import BF16, Shape, make_inputs, ours
from perf.case import OURS, Case, Entry
from perf.floor import floor


def _case(name: str, shape: Shape) -> Case:
    def contenders() -> Iterator[Entry]:
        yield floor(shape.nbytes)
        yield OURS, lambda: ours(ck.xqa_decode, make_inputs(shape))

    return Case("sweep", name, contenders, lambda times: None)


_UNIFORM = [(1, 512), (3, 10001), (37, 3333), (133, 1000), (256, 64), (1024, 64), (1023, 513)]
_SHAPES = {
    **{f"{batch:,} × {length:,}": Shape((length,) * batch) for batch, length in _UNIFORM},
    "1 × 131,072, 1 KV head": Shape((131072,), q_heads=8, kv_heads=1),
    **{
        f"45 × 7,777, {heads} KV heads": Shape((7777,) * 45, q_heads=8 * heads, kv_heads=heads)
        for heads in (2, 3, 4, 5)
    },
    "37 × 3,333, pages of 16": Shape((3333,) * 37, page_size=16),
    "3 × 50,000 among 500 × 200": Shape((200,) * 250 + (50000,) * 3 + (200,) * 250),
    "bf16, 1,024 × 64": Shape((64,) * 1024, BF16),
    "bf16, 37 × 3,333": Shape((3333,) * 37, BF16),
}
CASES = [_case(name, shape) for name, shape in _SHAPES.items()]
