"""Decoded training images in a memory-mapped temporary file."""

import tempfile

import jax
import numpy as np

from covidjax.backbones import Backbone
from covidjax.core import devices
from covidjax.core.implementation import resolve_implementation
from covidjax.data.dataset import ScanDataset
from covidjax.features.regions import Region
from covidjax.imaging.scan import Scan
from covidjax.runtime import distributed
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.storage.cache import get_cache_directory

MAX_DEVICE_MEMORY_FRACTION = 0.25


class ImageStore:
    """The inputs for all slices of all scans, indexed consecutively. Each host stores its shard.

    Attributes:
        slice_counts: The number of slices of each scan.
    """

    def __init__(self, data: ScanDataset, backbone: Backbone, region: Region) -> None:
        def read_resized_slices(scan: Scan) -> list[np.ndarray]:
            slices = region.read_slices(scan, data.preprocessing)
            return [item.make_input(backbone) for item in slices]

        size = backbone.image_size
        shape = (2, size, size) if region.is_lungs else (size, size)
        hosts = distributed.assign_hosts(data.rows["path"])
        local_rows = np.flatnonzero(hosts == distributed.get_process_index())
        local_counts = np.zeros(len(data), int)
        with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
            # A blank image comes first, as an empty file cannot be mapped.
            file.write(np.zeros(shape, np.float32).tobytes())
            scans = data.subset(local_rows).scans
            decoded = map_items_with_progress(
                read_resized_slices, scans, "Decoding", data.has_volumes
            )
            for row, images in zip(local_rows, decoded, strict=True):
                file.writelines(image.tobytes() for image in images)
                local_counts[row] = len(images)
            file.flush()
            self._pixels = np.memmap(file, np.float32, "r").reshape(-1, *shape)
        self.slice_counts: np.ndarray = np.sum(distributed.gather_host_values(local_counts), axis=0)
        self._slice_hosts = hosts.repeat(self.slice_counts)
        self._local_indices = np.cumsum(self._slice_hosts == distributed.get_process_index())

        self._device_pixels = None
        fits_device = self._pixels.nbytes < MAX_DEVICE_MEMORY_FRACTION * devices.get_memory_limit()
        is_single_host = distributed.get_process_count() == 1
        if fits_device and is_single_host and resolve_implementation() == "plain":
            mesh = devices.get_local_mesh()
            self._device_pixels = devices.replicate_tree(np.asarray(self._pixels), mesh)

    def get_device_images(self, indices: np.ndarray) -> np.ndarray | jax.Array:
        """Return ``get_images(indices)``, without a transfer if the images are on the device."""
        if self._device_pixels is None:
            return self.get_images(indices)
        return _gather_images(self._device_pixels, self._local_indices[indices])

    def get_images(self, indices: np.ndarray) -> np.ndarray:
        """Return an input for each of ``indices``. All hosts must pass the same."""
        hosts = self._slice_hosts[indices]
        local_indices = self._local_indices[indices[hosts == distributed.get_process_index()]]
        shards = distributed.gather_host_values(np.asarray(self._pixels[local_indices]))
        images = np.empty(indices.shape + self._pixels.shape[1:], np.float32)
        for host, shard in enumerate(shards):
            images[hosts == host] = shard
        return images


@jax.jit
def _gather_images(pixels: jax.Array, indices: jax.Array) -> jax.Array:
    return pixels[indices]
