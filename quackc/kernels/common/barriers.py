"""mbarriers, named by their 32-bit address in shared memory, and the other ways in which threads meet."""

from collections.abc import Sequence

from cutlass import Boolean, Int32

from quackc.kernels.common.internals import ptx, vector_of


def initialise(barrier: Int32, arrivals: int) -> None:
    ptx("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, arrivals)


def wait(barrier: Int32, phase: Int32) -> None:
    """Return once the phase of this parity is over. On a fresh barrier, parity 1 counts as over."""
    ptx(
        "{ .reg .pred over; RETRY: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1, 10000000; "
        "@!over bra RETRY; }",
        barrier,
        phase,
    )


def is_over(barrier: Int32, phase: Int32) -> Boolean:
    """Whether `wait` would return at once."""
    text = "{ .reg .pred over; mbarrier.test_wait.parity.shared::cta.b64 over, [$1], $2; selp.b32 $0, 1, 0, over; }"
    return ptx(text, barrier, phase, returns=[Int32])[0] != 0


def arrive_for(barrier: Int32, arrivals: int, when: Boolean) -> None:
    ptx("@$2 mbarrier.arrive.shared::cta.b64 _, [$0], $1;", barrier, arrivals, when)


def arrive(barrier: Int32, when: Boolean) -> None:
    ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when)


def arrive_expecting(barrier: Int32, size: int) -> None:
    """Arrive, and hold the phase open until copies have brought this many bytes."""
    ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, size)


def arrive_after_copies(barrier: Int32) -> None:
    """Arrive when this thread's cp.async copies so far have landed."""
    ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)


def arrive_after_copies_and_stores(barrier: Int32) -> None:
    """The copies hold the phase open, and only a plain arrival releases plain stores."""
    ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0]; mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def remote(address: Int32, rank: Int32 | int) -> Int32:
    """The same place in the shared memory of another CTA of the cluster."""
    return ptx("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, returns=[Int32], pure=True)[0]


def arrive_remote(barrier: Int32, rank: Int32 | int, when: Boolean) -> None:
    ptx("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", remote(barrier, rank), when)


def send(address: Int32, words: Sequence[Int32], barrier: Int32) -> None:
    """Store four words in another CTA, and count their bytes on its barrier. Both addresses are `remote`'s."""
    text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {vector_of(2, 4)}, [$1];"
    ptx(text, address, barrier, *words)


def post(address: Int32, word: Int32, barrier: Int32, rank: Int32, when: Boolean) -> None:
    """Store a word in another CTA, and arrive at its barrier when the word is there."""
    ptx(
        "@$3 mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$2], 4; "
        "@$3 st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];",
        remote(address, rank),
        word,
        remote(barrier, rank),
        when,
    )


def sync_warpgroup(warpgroup: Int32) -> None:
    ptx("bar.sync $0, 128;", warpgroup + 1)  # barrier 0 is the whole CTA's


def sync_first(threads: int) -> None:
    """The CTA's first so many threads meet."""
    ptx("bar.sync 15, $0;", threads)


def sync_cluster() -> None:
    ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def fence_async_proxy() -> None:
    """Order this thread's own accesses to shared memory with those of TMA and WGMMA."""
    ptx("fence.proxy.async.shared::cta;")


def acquire_for_async_proxy() -> None:
    """Let WGMMA read what an awaited barrier has made visible, without the two-way fence's wait for memory traffic."""
    ptx("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;")
