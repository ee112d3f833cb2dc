"""Nested dictionaries of arrays on disk, in Orbax's format. No call waits for another host."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from covidjax.storage.path_text import SURROGATE_PATTERN

# Orbax is imported lazily, because commands that do not save or load a model do not need it.
if TYPE_CHECKING:
    import orbax.checkpoint as orbax


def save_arrays(directory: Path, tree: dict[str, Any]) -> None:
    """Write ``tree`` into the new ``directory``, which the caller must publish atomically.

    Orbax's atomic writer stores the directory's path, which a shared model must not disclose.
    """
    from etils import epath

    handler = _make_handler()
    directory.mkdir()
    with _open_utf8_path(directory) as path:
        # NumPy arrays carry no device, so the checkpoint loads on any machine.
        handler.save(epath.Path(path), jax.tree.map(np.asarray, tree))
        handler.finalize(epath.Path(path))


def load_arrays(directory: Path) -> dict[str, Any]:
    """Return the tree that ``save_arrays`` wrote into ``directory``."""
    from etils import epath

    with _open_utf8_path(directory) as path:
        return _make_handler().restore(epath.Path(path))


def save_latest_checkpoint(directory: Path, step: int, tree: dict[str, Any]) -> None:
    """Atomically add checkpoint ``step`` to an existing ``directory``; delete the previous one."""
    import orbax.checkpoint as orbax

    with _open_utf8_path(directory) as path, _make_manager(path) as manager:
        manager.save(step, args=orbax.args.PyTreeSave(jax.tree.map(np.asarray, tree)))


def load_latest_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the tree that ``save_latest_checkpoint`` last completed, if any."""
    with _open_utf8_path(directory) as path, _make_manager(path) as manager:
        step = manager.latest_step()
        return None if step is None else manager.restore(step)


@contextlib.contextmanager
def _open_utf8_path(directory: Path) -> Iterator[Path]:
    """Yield the absolute path, or a link to it if it is not UTF-8, which TensorStore requires."""
    path = directory.absolute()
    if not SURROGATE_PATTERN.search(str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as link_directory:
        link = Path(link_directory, "checkpoint")
        link.symlink_to(path)
        yield link


def _make_host_options() -> "orbax.options.MultiprocessingOptions":
    """Return options that make this host the only participant, so that no barrier blocks it."""
    import orbax.checkpoint as orbax

    host_index = jax.process_index()
    return orbax.options.MultiprocessingOptions(
        primary_host=host_index,
        active_processes={host_index},
        barrier_sync_key_prefix=f"host{host_index}",
    )


def _make_handler() -> "orbax.PyTreeCheckpointHandler":
    import orbax.checkpoint as orbax

    # Weights compress poorly, and decompression would dominate the loading time.
    return orbax.PyTreeCheckpointHandler(
        use_ocdbt=True,
        use_zarr3=False,
        use_compression=False,
        multiprocessing_options=_make_host_options(),
    )


def _make_manager(directory: Path) -> "orbax.CheckpointManager":
    import orbax.checkpoint as orbax

    options = orbax.CheckpointManagerOptions(
        max_to_keep=1,
        step_prefix="epoch",
        create=False,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=_make_host_options(),
    )
    return orbax.CheckpointManager(directory, options=options, item_handlers=_make_handler())
