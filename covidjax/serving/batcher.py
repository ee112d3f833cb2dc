"""Dynamic batching: concurrent callers share the calls of one batched function."""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Runs the items that have queued up while its threads were busy. No item waits for a batch.

    Args:
        compute_batch: Returns one result per item.
        max_size: The largest batch.
        min_size: Fewer items than this run one at a time, as padding would cost more.
        thread_count: The number of concurrent calls of ``compute_batch``.
    """

    def __init__(
        self,
        compute_batch: Callable[[list[Item]], Sequence[Result]],
        max_size: int,
        min_size: int,
        thread_count: int,
    ) -> None:
        self._compute_batch = compute_batch
        self._max_size = max_size
        self._min_size = min_size
        self._max_queued_per_caller = max_size * thread_count
        self._queue: collections.deque[tuple[Item, Future[Result]]] = collections.deque()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(thread_count)

    def compute_results(self, items: Sequence[Item]) -> list[Result]:
        """Return each item's result. Many items are queued in turns, so others are not starved."""
        results = []
        for start in range(0, len(items), self._max_queued_per_caller):
            chunk = items[start : start + self._max_queued_per_caller]
            futures: list[Future[Result]] = [Future() for _ in chunk]
            with self._lock:
                self._queue.extend(zip(chunk, futures, strict=True))
            for _ in chunk:  # each task takes at least one item, if any is left
                self._pool.submit(self._run_next_batch)
            results += [future.result() for future in futures]
        return results

    def close(self) -> None:
        self._pool.shutdown()

    def _run_next_batch(self) -> None:
        with self._lock:
            size = self._max_size if len(self._queue) >= self._min_size else 1
            batch = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
        if not batch:
            return
        try:
            results = self._compute_batch([item for item, _ in batch])
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
