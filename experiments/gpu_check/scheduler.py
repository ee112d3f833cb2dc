"""A scheduler that runs tasks in parallel processes, because compilation takes most of the time.

A task starts in a shared phase, concurrently with others. By yielding None, it requests an
exclusive phase for timing, in which no other task runs until it ends.
"""

import contextlib
import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

Result = dict[str, Any]  # a JSON object
NamedResult = tuple[str, Result]
Task = Callable[[], Iterator[NamedResult | None]]

# After this fraction of the timeout, tasks that delay the exclusive phase of others are stopped.
SHARED_TIME_FRACTION = 2 / 3
POLL_SECONDS = 0.5


def run_tasks(
    tasks: Mapping[str, Task], max_processes: int, timeout: float
) -> Iterator[NamedResult]:
    """Yield results as they arrive. A task that crashes or exceeds ``timeout`` gets an error.

    Tasks start, and enter their exclusive phases, in the order of ``tasks``.
    """
    start_time = time.monotonic()
    timeout_result = {"error": f"not finished within {timeout:g} s"}
    queued_names = deque(tasks)
    processes: dict[Connection, BaseProcess] = {}  # in the order of their start
    waiting: set[Connection] = set()  # the tasks that are blocked before their exclusive phase
    exclusive: Connection | None = None  # the last task to enter it; no task starts while set

    def stop_task(connection: Connection) -> NamedResult:
        process = processes.pop(connection)
        _kill_process_tree(process)
        return process.name, timeout_result

    try:
        while (queued_names or processes) and (elapsed := time.monotonic() - start_time) < timeout:
            while queued_names and len(processes) < max_processes and not exclusive:
                name = queued_names.popleft()
                connection, process = _start_task(tasks[name], name)
                processes[connection] = process
            if waiting and not exclusive and elapsed > SHARED_TIME_FRACTION * timeout:
                running = [connection for connection in processes if connection not in waiting]
                yield from map(stop_task, running)
            if len(waiting) == len(processes):
                exclusive = next(iter(processes))
                waiting.remove(exclusive)
                exclusive.send(None)
            ready_connections: list[Any] = wait(list(processes), POLL_SECONDS)
            for connection in ready_connections:
                try:
                    message = connection.recv()
                except EOFError:  # the process has exited
                    process = processes.pop(connection)
                    process.join()
                    waiting.discard(connection)
                    if not waiting and exclusive not in processes:
                        exclusive = None
                    if process.exitcode:
                        yield process.name, {"error": f"exit status {process.exitcode}"}
                    continue
                if message is None:
                    waiting.add(connection)
                else:
                    yield message
        yield from map(stop_task, list(processes))
        yield from ((name, timeout_result) for name in queued_names)
    finally:
        for process in processes.values():
            _kill_process_tree(process)


def _start_task(task: Task, name: str) -> tuple[Connection, BaseProcess]:
    """Spawn a process for ``task``, and return the parent's end of its pipe and the process."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=_run_task, name=name, args=(task, name, child_connection))
    process.start()
    child_connection.close()
    return connection, process


def _run_task(task: Task, name: str, connection: Connection) -> None:
    try:
        for message in task():
            connection.send(message)
            if message is None:
                connection.recv()  # blocks until the exclusive phase is granted
    except Exception:
        connection.send((name, {"error": traceback.format_exc()}))


def _kill_process_tree(root_process: BaseProcess) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(root_process.pid)
        for process in (*root.children(recursive=True), root):
            process.kill()
