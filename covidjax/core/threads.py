"""Host thread pools. Image decoders and XLA release the GIL, so they run in parallel."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from covidjax.core.implementation import bind_implementation, get_implementation

T = TypeVar("T")
R = TypeVar("R")

_thread_budget = ContextVar[int | None]("thread_budget", default=None)


@cache
def count_cores() -> int:
    """Return the number of cores available to this process, within Slurm or Docker limits."""
    import joblib  # lazy, because single-image prediction does not need it

    return joblib.cpu_count()


def map_items_in_threads(
    function: Callable[[T], R], items: Collection[T], max_threads: int | None = None
) -> Iterator[R]:
    """Yield ``function(item)`` in order, prefetching at most two per thread to bound memory.

    A call from inside ``function`` gets that thread's share of the cores. One volume thus spreads
    its slices over all cores, and many volumes do not multiply the number of threads.
    """
    if len(items) < 2:
        yield from map(function, items)
        return
    # The extra thread has an item ready when a core becomes idle.
    budget = _thread_budget.get() or count_cores() + 1
    thread_count = min(budget, len(items), max_threads or budget)
    if thread_count == 1:
        yield from map(function, items)
        return
    function = bind_implementation(function, get_implementation())
    share = math.ceil(budget / thread_count)
    with ThreadPoolExecutor(
        thread_count, initializer=_thread_budget.set, initargs=(share,)
    ) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context that limits BLAS and LAPACK to one thread.

    Their idle threads otherwise busy-wait on XLA's cores, which can double a fit's time.
    """
    return _find_blas_libraries().limit(limits=1)


@cache  # the search takes a third of a small fit's time
def _find_blas_libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # loads the LAPACK that JAX calls

    return ThreadpoolController().select(user_api="blas")
