import os
import subprocess
import sys
import threading

import numpy as np
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from bayesda.utils.threads import map_matrices, serial_blas, thread_map


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_serial_blas_overlapping_threads_restore_limit():
    initial_counts, entered, exit_allowed = get_blas_thread_counts(), threading.Event(), threading.Event()

    def hold_serial_blas():
        with serial_blas():
            entered.set()
            exit_allowed.wait()

    other_thread = threading.Thread(target=hold_serial_blas)
    with threadpool_limits(2, "blas"):
        with serial_blas():
            other_thread.start()
            entered.wait()
            with serial_blas():
                pass
            assert get_blas_thread_counts() == {1}
        exit_allowed.set()
        other_thread.join()
        assert get_blas_thread_counts() == {2}
    assert get_blas_thread_counts() == initial_counts


def test_thread_count_follows_the_cpu_limit_below_openmp():
    code = "import sklearn; from bayesda.utils.threads import get_thread_count; print(get_thread_count())"
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "1", "OMP_NUM_THREADS": "8"}  # joblib applies it like a quota
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"


def test_thread_map_preserves_order_and_bounds_buffer():
    started = []
    results = thread_map(lambda i: started.append(i) or -i, range(1000), buffer_size_per_thread=2)
    assert next(results) == 0
    assert len(started) < 500
    assert list(results) == [-i for i in range(1, 1000)]


def test_map_matrices_matches_single_call():
    matrices = np.random.default_rng(0).normal(size=(301, 2, 60, 60))
    assert_allclose(map_matrices(np.linalg.inv, matrices), np.linalg.inv(matrices), rtol=1e-6)
