"""Calls on Dask arrays are lazy, correct for any chunking, and single-threaded in each task."""

import ctypes
import threading
import time

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose

import fastact as fa
from fastact_kernels.cpu import thread_pool

from ..support import assert_same_bits, random_normal, run_python
from .container_cases import for_each_case


def fail_on_compute(*args, **kwargs):
    pytest.fail("a lazy array was computed implicitly")


@pytest.fixture(autouse=True)
def forbid_implicit_compute():
    with dask.config.set(scheduler=fail_on_compute):
        yield


def compute(array):
    values = array.compute(scheduler="sync")
    assert values.dtype == array.dtype
    assert np.isnan(array.size) or values.shape == array.shape
    return values


@for_each_case
def test_operands_chunked_differently_along_every_axis(case):
    arrays = case.create_arrays()
    lazy = [da.from_array(array, 2 + k % 2) for k, array in enumerate(arrays)]
    for mixed in (lazy, [*lazy[:1], *arrays[1:]], [*arrays[:-1], lazy[-1]]):
        for actual, expected in zip(case(*mixed), case(*arrays), strict=True):
            assert_allclose(compute(actual), expected, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("shape", [(2, 7, 7), (1, 3, 8), (1, 8, 3), (1, 4, 1)])
@pytest.mark.parametrize("has_float_mask", [False, True])
def test_causal_with_chunked_queries_and_keys(shape, has_float_mask):
    x, bias = random_normal(shape), random_normal(shape[-1], seed=1)
    mask, lazy = bias if has_float_mask else bias > -2, da.from_array(x, (1, 2, 4))
    y = fa.log_softmax(lazy, mask=da.from_array(mask, 3), causal=True)
    assert y.numblocks[1] > 1
    assert_same_bits(compute(y), fa.log_softmax(x, mask=mask, causal=True))


def test_blocks_do_not_grow_when_the_reduction_axis_is_rechunked():
    y = fa.softmax(da.zeros((10**6, 10**5), chunks=(10**4, 10**4)))
    assert y.chunksize == (10**3, 10**5)


def test_dtypes_numbers_and_reductions_to_a_scalar():
    x = random_normal((40, 6), np.float16)
    lazy = da.from_array(x, 5)
    assert_same_bits(compute(fa.reglu(lazy, 2.0)), fa.reglu(x, 2.0))
    assert_same_bits(compute(fa.logsumexp(lazy, None)), fa.logsumexp(x, None))
    assert_same_bits(compute(fa.relu(lazy[0, 0])), fa.relu(x[0, 0]))
    assert_same_bits(compute(fa.logsumexp.backward(1.0, lazy)), fa.logsumexp.backward(1.0, x))
    for weight in (0.1, random_normal((40, 1)), random_normal((2, 1, 6))):
        dx, dweight = map(compute, fa.prelu.backward(lazy, lazy, weight))
        expected_dx, expected_dweight = fa.prelu.backward(x, x, weight)
        assert_same_bits(dx, expected_dx)
        assert_allclose(dweight, expected_dweight, 3e-7, strict=True)  # float32, and never float16
    column = fa.reglu.backward(lazy, lazy, lazy[0])[1]
    assert_same_bits(compute(column), fa.reglu.backward(x, x, x[0])[1])
    assert compute(fa.softmax(da.arange(6, chunks=2))).dtype == np.float64


def test_calls_with_different_scalars_do_not_share_tasks():
    x = da.from_array(np.array([-1.0]))
    results = [fa.linear(x, 2), fa.linear(x, 3), fa.reglu(4.0, x), fa.reglu(5.0, x), fa.relu(x)]
    assert dask.compute(*results, scheduler="sync") == (-2, -3, -4, -5, 0)


def test_fused_functions_with_the_same_name_do_not_share_tasks():
    def create_multiplier(factor):
        return fa.fuse(lambda x: factor * x)

    x = da.ones(1)
    assert dask.compute(create_multiplier(2)(x), create_multiplier(3)(x), scheduler="sync") == (
        2,
        3,
    )


def test_summed_gradients_skip_masked_blocks():
    x = np.ma.masked_invalid([[-1, np.nan], [np.nan, np.nan], [-2, np.nan]])
    _, dweight = fa.prelu.backward(1.0, da.from_array(x, 1, asarray=False), np.ones(2))
    assert compute(dweight).tolist() == [-3, None]


def test_unknown_lengths():
    x = random_normal((9, 4))
    lazy = da.from_array(x, 2)
    filtered = lazy[lazy[:, 0] > 0]
    for f in (fa.relu, fa.softmax, fa.logsumexp):
        assert_same_bits(compute(f(filtered)), f(x[x[:, 0] > 0]))
    dweight = fa.prelu.backward(1.0, filtered, np.ones(4))[1]
    assert_allclose(compute(dweight), x[x[:, 0] > 0].clip(max=0).sum(0), 1e-6)
    with pytest.raises(ValueError, match=r"softmax: x has shape \(nan, 4\).* must be known"):
        fa.softmax(filtered, 0)


def test_invalid_calls_raise_eagerly():
    x = da.zeros((4, 5), chunks=2)
    for call, error, message in [
        (lambda: fa.softplus(x, -1), ValueError, "softplus: beta"),
        (lambda: fa.relu(x.astype(complex)), TypeError, "relu: x must be"),
        (lambda: fa.swiglu(x, x.T), ValueError, "swiglu: the shapes"),
        (lambda: fa.softmax(x, 2), ValueError, "softmax: axis 2"),
        (lambda: fa.softmax(x, mask=x.T), ValueError, "softmax: mask must broadcast"),
        (lambda: fa.softmax(x, 0, causal=True), ValueError, "softmax: causal needs"),
        (lambda: fa.glu(x), ValueError, "glu: the axis must have an even length"),
        (lambda: fa.glu.backward(x, x, 0), ValueError, "glu.backward: dy must broadcast"),
        (lambda: fa.relu(x, out=np.zeros((4, 5))), TypeError, "relu: out must be a Dask array"),
        (lambda: fa.relu(x, out=x.astype("f4")), TypeError, "relu: out must have dtype"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_out_stays_lazy():
    x = da.from_array(np.array([-1.0, 2]), 1)
    assert fa.relu(x, out=x) is x
    assert compute(x).tolist() == [0, 2]


def test_xarray_over_dask_over_masked_arrays():
    x = random_normal((4, 6), float)
    y = fa.softmax(xr.DataArray(x, dims=["a", "b"]).chunk(3), dim="a")
    assert y.dims == ("a", "b")
    assert_allclose(compute(y.data), scipy.special.softmax(x, 0))
    masked_x = np.ma.masked_less(x, -1)
    y = compute(fa.softmax(da.from_array(masked_x, 2, asarray=False), causal=True))
    assert y.tolist() == fa.softmax(masked_x, causal=True).tolist()


def run_on_pool(callback, count):
    """Run `callback(0)` to `callback(count − 1)` on the thread pool, in place of a kernel."""
    int64 = ctypes.c_int64
    task_type = ctypes.CFUNCTYPE(None, int64, int64, int64)
    task = task_type(lambda _, start, stop: [callback(k) for k in range(start, stop)] and None)
    if thread_pool._state.parallel_for:
        ctypes.CFUNCTYPE(None, task_type, int64, int64, int64)(thread_pool._state.parallel_for)(
            task, 0, count, 1
        )
    else:
        task(0, 0, count)


def count_active_threads():
    thread_ids = set()
    run_on_pool(lambda k: (thread_ids.add(threading.get_ident()), time.sleep(0.005)), 20)
    return len(thread_ids)


def test_disable_threading_suspends_running_workers():
    thread_pool.resize(2)
    with thread_pool.disable_threading():
        assert count_active_threads() == 1
    assert any(count_active_threads() == 2 for _ in range(50))


def test_a_concurrent_caller_replaces_a_worker():
    thread_pool.resize(2)
    has_started, may_finish = threading.Event(), threading.Event()
    second = threading.Thread(
        target=run_on_pool, args=(lambda k: (has_started.set(), may_finish.wait()), 1)
    )
    run_on_pool(lambda k: (second.start(), has_started.wait()), 1)  # it finds the pool busy
    try:
        assert count_active_threads() == 1
    finally:
        may_finish.set()
        second.join()


def test_dask_tasks_start_no_worker_threads(tmp_path):
    (tmp_path / "job.py").write_text(
        """
import threading
import dask.array as da, numpy as np, fastact as fa
from distributed import Client

def count_workers():
    return sum(thread.name.startswith("fastact") for thread in threading.enumerate())

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(800, 800)).astype("f4")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # its health endpoint
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        y = fa.softmax(fa.relu(da.from_array(x, 400)), causal=True).compute()
        assert list(client.run(count_workers).values()) == [0, 0]
    fa.relu(da.from_array(x, 400)).compute(scheduler="threads")
    assert count_workers() == 0
    assert (y == fa.softmax(fa.relu(x), causal=True)).all()
    assert count_workers() == 3
"""
    )
    code = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]], check=True)"
    run_python(code, str(tmp_path / "job.py"), FASTACT_NUM_THREADS="4", TMPDIR=str(tmp_path))
