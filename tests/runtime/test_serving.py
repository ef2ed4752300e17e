"""Faults that servers meet with kernel libraries, as far as a fake driver can show them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.fakes import bundles, tensors
from tests.runtime.fakes.driver import NO_CONTEXT
from tests.runtime.fakes.native import compiled
from tests.runtime.fakes.tensors import Tensor


def small_call(lib, device=0, **keywords):
    return lib.linear(Tensor(8, 64, device=device), Tensor(32, 64, device=device), **keywords)


@pytest.mark.parametrize("capturing", [0, 0x700])
def test_an_idle_rank_launches_nothing(dense, driver, capturing):
    driver.capturing = capturing
    assert dense.linear(Tensor(0, 4096), Tensor(512, 4096), stream=capturing).shape == (0, 512)
    assert (driver.launch_count, driver.loads, driver.capture_broken) == (0, 0, False)


def test_an_empty_sum_still_launches_with_its_maps_zeroed(dense):
    out = dense.linear(Tensor(8, 0), Tensor(32, 0), bias=Tensor(32))
    passed = dense.passed()
    assert (passed["a.map"], passed["b.map"], passed["k"], passed["out.map"].address) == (None, None, 0, out.address)


ODD_PITCHES = {
    "out": (Tensor(8, 768), Tensor(50257, 768)),
    "x": (Tensor(8, 65)[:, :64], Tensor(32, 64)),
    "w": (Tensor(8, 64), Tensor(32, 72)[:, 1:65]),
}


@pytest.mark.parametrize("culprit", ODD_PITCHES)
def test_an_odd_pitch_gets_the_general_kernel_or_a_refusal(dense, gemms, driver, refused, culprit):
    small_call(dense)
    dense.linear(*ODD_PITCHES[culprit])
    small_call(dense)
    assert ["general" in launch.kernel for launch in driver.launches] == [False, True, False]
    tensors.allocated.clear()
    with refused(f"alignment({culprit}) = 2 bytes"):
        gemms("dtype: bf16, fallback: false").linear(*ODD_PITCHES[culprit])
    assert tensors.allocated == []


def test_views_keep_their_pitch(dense):
    x, out = Tensor(33, 2112)[:, :1536], Tensor(33, 2048)[:, 512:1024]
    dense.linear(x, Tensor(512, 1536), out=out)
    seen = [dense.passed()[name] for name in ("a.map", "out.map")]
    assert [(map.address, map.sizes, map.byte_strides) for map in seen] == [
        (x.address, [1536, 33], [4224]),
        (out.address, [512, 33], [4096]),
    ]


@pytest.mark.parametrize("stride", [0, 1, 65, -3, 2**62])
def test_one_row_may_have_any_stride(dense, stride):
    dense.linear(Tensor(1, 64, strides=(stride, 1)), Tensor(32, 64), out=Tensor(1, 32, strides=(stride, 1)))
    assert dense.passed()["a.map"].byte_strides == [0]


def test_an_output_may_not_overlap(dense, refused):
    x, w, wide = Tensor(64, 64), Tensor(64, 64), Tensor(65, 192)
    for keywords, phrase in [
        ({"out": x}, "out overlaps x"),
        ({"out": w}, "out overlaps w"),
        ({"out": Tensor(64, 64, strides=(0, 1))}, "overlaps itself"),
        ({"out": Tensor(64, 64, strides=(56, 1))}, "overlaps itself"),
        ({"out": wide[:64, 56:120], "x": wide[:64, :64]}, "out overlaps x"),
        (
            {"out": wide[:64, :64], "c": wide[1:, :64]},
            "out overlaps c. Give it memory of its own, or pass the very same",
        ),
        ({"out": x, "x": Tensor(64, 64), "bias": Tensor(64, address=x.address + 128)}, "out overlaps bias"),
    ]:
        with refused(phrase):
            dense.linear(**{"x": x, "w": w} | keywords)


def test_column_slices_of_one_matrix_and_an_update_in_place_are_served(dense, driver):
    w, wide, c = Tensor(64, 64), Tensor(64, 192), Tensor(2, 32, 64)
    dense.linear(wide[:, :64], w, c=wide[:, 128:], out=wide[:, 64:128])
    dense.linear(Tensor(2, 32, 64), w, c=c, out=c)
    dense.linear(Tensor(2, 32, 64), w, c=c, out=Tensor(64, 64, address=c.address))
    assert driver.launch_count == 3


def test_offsets_may_pass_two_to_the_31_and_sizes_may_not(dense, refused):
    dense.linear(Tensor(17000, 64), Tensor(128256, 64))
    assert dense.passed()["out.map"].sizes == [128256, 17000]
    with refused("x has shape (2147483648, 64)", "below 2^31"):
        dense.linear(Tensor(2**31, 64), Tensor(32, 64))
    with refused("x has shape (65536, 32768, 64)", "below 2^31"):
        dense.linear(Tensor(2**16, 2**15, 64), Tensor(32, 64))


def test_a_first_use_in_a_capture(dense, driver):
    driver.capturing = 0x700
    tensors.set_stream(0x700)
    small_call(dense)
    assert (driver.last.captured, driver.capture_broken, driver.capture_mode) == (True, False, 0)


def test_tensors_on_another_device_than_the_current_one(dense, driver):
    tensors.set_stream(0x701, device=1)
    outputs = [small_call(dense, device) for device in (1, 0, 1)]
    assert [out.device for out in outputs] == [1, 0, 1]
    assert [(launch.context, launch.stream) for launch in driver.launches] == [(1, 0x701), (0, 0), (1, 0x701)]
    assert (driver.current, driver.loads) == (0, 1)


def test_a_thread_with_no_context(dense, driver):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(small_call, dense, 1).result()
        assert (driver.last.context, pool.submit(lambda: driver.current).result()) == (1, NO_CONTEXT)


def test_the_callers_own_context_is_used_even_when_its_handle_is_reused(dense, driver):
    for device in 0, 0, 1:
        driver.make_current(20, device)
        small_call(dense, 0)
    assert [launch.context for launch in driver.launches] == [20, 20, 0]
    assert driver.current == 20


@pytest.mark.parametrize("cluster", [1, 2])
def test_the_grid_follows_each_devices_sm_count(gemms, driver, cluster):
    driver.device_count = 3
    driver.sm_counts[:3] = 78, 114, 132
    lib = gemms(f"dtype: bf16, tile: 128x256, cluster: {cluster}x1, persistence: static")
    for device in range(3):
        lib.linear(Tensor(8192, 64, device=device), Tensor(8192, 64, device=device))
    assert [launch.grid[0] for launch in driver.launches] == [78, 114, 132]


@pytest.mark.parametrize(("capability", "shown"), [(80, "8.0"), (100, "10.0")])
def test_a_wrong_gpu(dense, driver, refused, capability, shown):
    driver.capabilities[0] = capability
    for attempt in dense.preload, lambda: small_call(dense):
        with refused(f"Fake GPU {capability}", f"capability {shown}", "sm_90a", "a bundle built for this one"):
            attempt()
    small_call(dense, device=1)
    assert driver.last.device == 1


def test_an_old_driver_is_called_old_although_it_lacks_functions(gemms, refused, tmp_path):
    source = tmp_path / "old.c"
    source.write_text("int cuDriverGetVersion(int *version) { *version = 11040; return 0; }")
    with refused("too old", "supports CUDA 11.4", "needs CUDA 12.9", "Upgrade to driver 575.51.03"):
        small_call(gemms("dtype: bf16", driver=str(compiled(source, "old.so"))))


def test_no_driver_and_no_device(gemms, driver, refused, tmp_path):
    with refused("no NVIDIA driver", "absent.so", "575.51.03"):
        small_call(gemms("dtype: bf16", driver=str(tmp_path / "absent.so")))
    driver.device_count = 0
    with refused("cannot start the NVIDIA driver"):
        gemms("dtype: bf16").preload()


def test_a_failed_launch_leaves_the_current_device_and_the_library_usable(dense, driver, refused):
    driver.launch_result = 700
    with refused("cannot launch gemm_bf16", "(700)"):
        small_call(dense, device=1)
    driver.launch_result = 0
    assert small_call(dense, device=1).shape == (8, 32)


def test_preload_loads_each_cubin_once(load, driver):
    manifest = bundles.gemm_manifest("dtype: [bf16, f16]")
    lib = load(manifest)
    assert driver.calls == 0
    lib.preload()
    lib.preload()
    small_call(lib)
    assert driver.loads == len(manifest["variants"])


def test_preload_makes_no_context(dense, driver):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dense.preload).result()
    loads = driver.loads
    assert driver.contexts_made == 0
    small_call(dense)
    assert driver.loads == loads > 0


def test_threads_on_their_own_streams_launch_what_one_thread_would(dense, driver):
    calls = [(Tensor(m, 64), Tensor(4096, 64), Tensor(m, 4096)) for m in range(1, 5000, 10)]
    start = threading.Barrier(4)

    def work(stream):
        tensors.set_stream(stream)
        for x, w, out in calls:
            dense.linear(x, w, out=out)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stream: (start.wait(), work(stream)), (1, 2, 3, 4)))
    work(5)
    seen = {stream: [] for stream in range(1, 6)}
    for launch in driver.launches:
        seen[launch.stream].append((launch.kernel, launch.grid, bytes(launch.parameter_bytes)))
    assert len(seen[5]) == len(calls)
    assert all(launches == seen[5] for launches in seen.values())


def test_a_blocked_launch_does_not_hold_the_gil(dense, driver):
    driver.hold_launches = 1
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(small_call, dense)
        while driver.hold_launches == 1 and not blocked.done():
            time.sleep(0.001)
        driver.hold_launches = 0
        assert blocked.result().shape == (8, 32)
