"""Dynamic batching."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving_helpers import wait_until

from covidjax.serving.batcher import Batcher


def test_callers_share_batches_and_a_single_item_runs_at_once():
    batches = []
    may_finish = threading.Event()

    def negate_items(items):
        batches.append(items)
        may_finish.wait(60)
        return [-item for item in items]

    batcher = Batcher(negate_items, max_size=4, min_size=3, thread_count=1)
    with contextlib.closing(batcher), ThreadPoolExecutor(7) as pool:
        futures = [pool.submit(batcher.compute_results, [0])]
        wait_until(lambda: batches)
        futures += [pool.submit(batcher.compute_results, [item]) for item in range(1, 7)]
        wait_until(lambda: len(batcher._queue) == 6)
        may_finish.set()
        assert [future.result() for future in futures] == [[-item] for item in range(7)]
    assert list(map(len, batches)) == [1, 4, 1, 1]


def test_batcher_continues_after_an_error():
    batcher = Batcher(lambda items: [1 / item for item in items], 2, 2, thread_count=2)
    with contextlib.closing(batcher):
        with pytest.raises(ZeroDivisionError):
            batcher.compute_results([0])
        assert batcher.compute_results(range(1, 12)) == [1 / item for item in range(1, 12)]
