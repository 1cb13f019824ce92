"""Synchronisation: between warps, between blocks and between kernels."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_kernels.primitives.numeric import select
from cute_kernels.primitives.ptx import ptx, target_sm
from cute_kernels.primitives.tracing import TraceObject

# A launch of at most this many threads is bound by latency, and gains by prefetching its input.
_SMALL_LAUNCH_THREADS = 2**16


def wait_for_previous_kernel() -> None:
    """The PDL wait, which every global access must follow. It does nothing without PDL."""
    if target_sm() >= 90:
        ptx("griddepcontrol.wait;", None, pure=False)
        ptx("griddepcontrol.launch_dependents;", None, pure=False)


def is_small_launch() -> Boolean:
    return cute.arch.grid_dim()[0] <= _SMALL_LAUNCH_THREADS // cute.arch.block_dim()[0]


def prefetch_to_l2(pointer: cute.Pointer) -> None:
    """A hint, so it may precede the PDL wait."""
    ptx("prefetch.global.L2 [$0];", None, Int64(pointer.toint()), pure=False)


@cute.jit
def prefetch_if(wanted: Boolean, pointer: cute.Pointer) -> None:
    if wanted:
        prefetch_to_l2(pointer)


def prefetch_to_l1(wanted: Boolean, pointer: cute.Pointer, sink: cute.Pointer) -> None:
    """prefetch.global.L1 leaves the L1 cold, so cp.async copies a byte to a shared word."""
    text = "{.reg .pred p; setp.ne.s32 p, $0, 0; @p cp.async.ca.shared.global [$1], [$2], 4, 1;}"
    ptx(text, None, Int32(wanted), _address(sink), Int64(pointer.toint()) & -4, pure=False)


def keep_alive(value: Int32, sink: cute.Pointer) -> None:
    """Keep the load of a value that nothing uses, by a store that practically never happens."""
    text = "{.reg .pred p; setp.eq.s32 p, $1, 0x80C0FFEE; @p st.volatile.shared.b32 [$0], $1;}"
    ptx(text, None, _address(sink), value, pure=False)


def is_last_to_arrive(counter: cute.Pointer, expected: Int32) -> Boolean:
    """Count one arrival. The last one leaves the counter at zero, ready for the next launch."""
    last = expected - 1
    text = "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
    return ptx(text, Int32, Int64(counter.toint()), last, pure=False) == last


def _address(barrier: cute.Pointer) -> Int32:
    return Int32(barrier.toint())


def read_from_block(pointer: cute.Pointer, block: int) -> Float32:
    """The float at this shared-memory address in another block of the cluster."""
    mapped = ptx(f"mapa.shared::cluster.u32 $0, $1, {block};", Int32, _address(pointer))
    return ptx("ld.shared::cluster.f32 $0, [$1];", Float32, mapped, pure=False)


def init_barrier(barrier: cute.Pointer, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared.b64 [$0], {arrivals};", None, _address(barrier), pure=False)


def wait_barrier(barrier: cute.Pointer, parity: Int32) -> None:
    wait = "try_wait" if target_sm() >= 90 else "test_wait"
    text = f"{{.reg .pred p; AGAIN: mbarrier.{wait}.parity.shared.b64 p, [$0], $1; @!p bra AGAIN;}}"
    ptx(text, None, _address(barrier), parity, pure=False)


def arrive(barrier: cute.Pointer) -> None:
    """Every lane arrives. One for each warp is no faster, and racecheck cannot follow it."""
    text = "{.reg .b64 state; mbarrier.arrive.shared.b64 state, [$0];}"
    ptx(text, None, _address(barrier), pure=False)


def _arrive_in_partner(barrier: cute.Pointer) -> None:
    """One arrival for the warp, on the same barrier in the other block of a cluster of two."""
    text = (
        "{.reg .pred p; .reg .b32 a; elect.sync _|p, -1; mapa.shared::cluster.u32 a, $0, $1;"
        " @p mbarrier.arrive.shared::cluster.b64 _, [a];}"
    )
    ptx(text, None, _address(barrier), Int32(cute.arch.block_idx_in_cluster()) ^ 1, pure=False)


def arrive_after_async_copies(barrier: cute.Pointer) -> None:
    ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", None, _address(barrier), pure=False)


class Ring(TraceObject):
    """One thread's place in a ring of shared-memory slots, each with a full and an empty barrier.

    The DSL's own pipelines need SM90; this one also runs on SM80.
    """

    def __init__(
        self, barriers: cute.Pointer, slots: int, relay: bool = False, paired: bool = False
    ) -> None:
        """A `relay` is for consumers that wait for other consumers, on a third set of barriers.

        The two blocks of a `paired` cluster fill each other's slots, so both must release one.
        """
        self.barriers, self.paired = barriers, paired
        self.fulls = barriers + 2 * slots if relay else barriers
        self.slots = slots
        # In a register tensor, the position survives dynamic loops.
        self.position = cute.make_rmem_tensor(2, Int32)
        self.position.fill(0)

    def init_barriers(self, producer_arrivals: int, consumer_warps: int) -> None:
        for slot in range(self.slots):
            init_barrier(self.full(slot), producer_arrivals)
            init_barrier(self._empty(slot), (32 + self.paired) * consumer_warps)

    def full(self, slot: Int32) -> cute.Pointer:
        return self.fulls + slot

    def _empty(self, slot: Int32) -> cute.Pointer:
        return self.barriers + self.slots + slot

    def _advance(self) -> tuple[Int32, Int32]:
        slot, lap = self.position[0], self.position[1]
        wraps = slot == self.slots - 1
        self.position[0] = select(wraps, Int32(0), slot + 1)
        self.position[1] = select(wraps, lap ^ 1, lap)
        return slot, lap

    def next_empty(self) -> Int32:
        """The producer's next slot, once every consumer has released it."""
        slot, lap = self._advance()
        wait_barrier(self._empty(slot), lap ^ 1)
        return slot

    def next_full(self) -> Int32:
        """A consumer's next slot, once its data has landed."""
        slot, lap = self._advance()
        wait_barrier(self.full(slot), lap)
        return slot

    def release(self, slot: Int32) -> None:
        arrive(self._empty(slot))
        if self.paired:
            _arrive_in_partner(self._empty(slot))

    def outlast_partner(self) -> None:
        """For the producer: a block must not exit while the other's releases are on their way."""
        for _ in range(self.slots if self.paired else 0):
            self.next_empty()
