"""Checkpoints of arrays."""

import os
import sys

import numpy as np
import pytest

from covidjax.storage.checkpoints import load_arrays, save_arrays


@pytest.mark.skipif(sys.platform != "linux", reason="requires file names of arbitrary bytes")
def test_checkpoint_round_trips_in_non_utf8_directory(tmp_path):
    directory = tmp_path / os.fsdecode(b"mod\xe8le")
    save_arrays(directory, {"weights": np.arange(3)})
    assert load_arrays(directory)["weights"].tolist() == [0, 1, 2]
    assert load_arrays(directory.rename(tmp_path / "model"))["weights"].tolist() == [0, 1, 2]
