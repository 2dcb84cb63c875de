"""Run NumPy operations on several threads, without contention from BLAS threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from bayesda.utils.arrays import Array
from bayesda.utils.constants import TASK_COST

_blas_limit_lock = threading.Lock()


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _count_usable_cpus() -> int:
    return cpu_count()  # reads the cgroup files, which is too slow to repeat in every call


def get_thread_count() -> int:
    """Return the smaller of the usable CPUs, after any container quota, and OpenMP's limit, which joblib sets."""
    libraries = _get_threadpool_controller().select(user_api="openmp").lib_controllers
    return min([_count_usable_cpus(), *(library.num_threads for library in libraries)])


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread. More threads slow down small matrices and contend with this package's threads.

    The limit is process-wide, and threadpoolctl lets only the thread that set it restore it. The first caller therefore
    holds a lock until it exits, and concurrent callers change nothing.
    """
    with ExitStack() as stack:
        if _blas_limit_lock.acquire(blocking=False):
            stack.callback(_blas_limit_lock.release)
            stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        yield


def thread_map[T, R](
    function: Callable[[T], R], items: Sequence[T], *, buffer_size_per_thread: int = 64
) -> Iterator[R]:
    """Run `ThreadPoolExecutor.map` under `serial_blas`, with a bounded number of buffered results per thread.

    joblib polls for its results, which costs about 5 ms per call: a fifth of a small fit.
    """
    thread_count = 1 if len(items) < 2 else min(len(items), get_thread_count())
    if thread_count == 1:
        yield from map(function, items)
        return
    with serial_blas(), ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=buffer_size_per_thread * thread_count)


def thread_map_after_first[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Process the first item serially, to populate shared caches once, and the others with `thread_map`."""
    # Once started, BLAS threads would busy-wait and contend with the thread pool.
    with serial_blas() if len(items) > 1 else nullcontext():
        yield from map(function, items[:1])
        yield from thread_map(function, items[1:], buffer_size_per_thread=4)


def map_matrices(function: Callable[[Array], Array], matrices: Array) -> Array:
    """Apply `function`, which treats draws independently, to `matrices` (S, ..., q, q).

    The draws are processed in batches, which uses every core and lets Ctrl-C interrupt between batches.
    """
    q = matrices.shape[-1]
    batch_size = max(int(TASK_COST / (np.prod(matrices.shape[1:-2]) * (q + 10) ** 3)), 1)
    if len(matrices) <= batch_size:
        return function(matrices)
    batches = [slice(start, start + batch_size) for start in range(0, len(matrices), batch_size)]
    shape = function(matrices[:1]).shape[1:]
    result = np.empty((len(matrices), *shape))
    for batch, batch_result in zip(
        batches, thread_map(lambda batch: function(matrices[batch]), batches, buffer_size_per_thread=4), strict=True
    ):
        result[batch] = batch_result
    return result
