"""Map a function over items in a thread pool, with a bounded number of pending results."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

from attune.utils.host_resources import get_available_memory

T = TypeVar("T")
R = TypeVar("R")

_BYTES_PER_WORKER = 2**30


def get_core_count() -> int:
    """Return the number of usable cores, limited by the cgroup's CPU quota and OMP_NUM_THREADS."""
    from joblib import cpu_count

    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(int(cpu_count()), int(limit)) if limit.isdigit() else int(cpu_count()), 1)


@contextmanager
def _limit_threads(
    get_count: Callable[[], int], set_count: Callable[[int], None], count: int
) -> Iterator[None]:
    previous_count = get_count()
    set_count(count)
    try:
        yield
    finally:
        set_count(previous_count)


@contextmanager
def map_in_parallel(
    function: Callable[[T], R],
    items: Sequence[T],
    *,
    core_count: int | None = None,
    uses_torch: bool = False,
    uses_itk: bool = False,
) -> Iterator[Iterator[R]]:
    """Yield an iterator over the results, in order. Threads suffice: zlib, SciPy, ITK and torch release the GIL.

    Args:
        function: A thread-safe function.
        items: Its arguments.
        core_count: The number of cores to use. Default: `get_core_count()`.
        uses_torch: Give torch's thread pool only the cores in excess of the worker count.
        uses_itk: Limit ITK's thread pool to the same count.
    """
    core_count = core_count or get_core_count()
    worker_count = max(min(core_count, len(items), get_available_memory() // _BYTES_PER_WORKER), 1)
    thread_count = core_count // worker_count
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))  # idle BLAS threads busy-wait
        if uses_torch:
            import torch

            stack.enter_context(_limit_threads(torch.get_num_threads, torch.set_num_threads, thread_count))
        if uses_itk:
            from SimpleITK import ProcessObject

            accessors = (
                ProcessObject.GetGlobalDefaultNumberOfThreads,
                ProcessObject.SetGlobalDefaultNumberOfThreads,
            )
            stack.enter_context(_limit_threads(*accessors, thread_count))
        pool = ThreadPoolExecutor(worker_count, thread_name_prefix="map")
        stack.callback(pool.shutdown, cancel_futures=True)

        def iterate_results() -> Iterator[R]:
            pending: deque[Future[R]] = deque()
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 4 * worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

        yield iterate_results()
