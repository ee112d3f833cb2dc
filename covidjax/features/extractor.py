"""Batched, cached feature extraction with one or more backbones."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from covidjax.backbones import Backbone
from covidjax.backbones.cpu_kernels.convolution import add_precomputed_kernels
from covidjax.backbones.initialization import Variables
from covidjax.core import devices
from covidjax.core.implementation import resolve_implementation
from covidjax.core.padding import pad_rows
from covidjax.core.threads import map_items_in_threads
from covidjax.data.dataset import ScanDataset, ValidatedScans
from covidjax.data.scan_cache import ScanResults, get_or_compute_values
from covidjax.data.validation import (
    ReadErrors,
    hash_reader_code,
    raise_on_read_errors,
    validate_dataset,
)
from covidjax.features import slice_features
from covidjax.features.network import (
    NETWORK_MODULES,
    call_network,
    extract_sharded_features,
    get_inference_batch_size,
)
from covidjax.features.regions import WHOLE_IMAGE, Region, RegionSlice
from covidjax.features.slice_features import OOD_THUMBNAIL_SIZE, SliceFeatures
from covidjax.imaging.decoding import UnreadableImageError
from covidjax.imaging.preprocessing import Preprocessing, Slices, read_slices
from covidjax.imaging.resizing import resize_image
from covidjax.imaging.scan import Scan
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.segmentation.segmenter import resize_to_working_size
from covidjax.storage.cache import hash_values
from covidjax.storage.source_hash import hash_source

ScanBatch = list[tuple[str, Scan]]  # each scan with its content hash
# Receives a scan's content hash, the scan, its decoded slices, and those in the region.
ScanObserver = Callable[[str, Scan, Slices, list[RegionSlice]], None]
SliceInputs = tuple[np.ndarray, ...]  # one slice, as the input of each backbone


@dataclasses.dataclass(frozen=True, eq=False)
class Extractor:
    """A backbone with its variables.

    Attributes:
        backbone: The first backbone.
        variables: Its Flax variables.
        others: Further extractors, whose features are concatenated after this one's.
        region: What all the backbones see of a scan.
    """

    backbone: Backbone
    variables: Variables
    others: tuple["Extractor", ...] = ()
    region: Region = WHOLE_IMAGE

    @classmethod
    def from_parts(cls, parts: Sequence["Extractor"], region: Region) -> "Extractor":
        return dataclasses.replace(parts[0], others=tuple(parts[1:]), region=region)

    @property
    def parts(self) -> tuple["Extractor", ...]:
        return (self, *self.others)

    @property
    def batch_size(self) -> int:
        return max(get_inference_batch_size(part.backbone) for part in self.parts)

    @property
    def fingerprint(self) -> str:
        """A hash of everything the features depend on, except the scan and its preprocessing."""
        code = hash_source(*NETWORK_MODULES, slice_features.__name__, __name__), hash_reader_code()
        platform = jax.default_backend(), resolve_implementation()
        weights = [part._weights_hash for part in self.parts]
        return hash_values(code, platform, weights, self.region.fingerprint)

    @functools.cached_property
    def single_device_variables(self) -> Variables:
        return jax.device_put(self.variables)

    @functools.cached_property
    def replicated_variables(self) -> Variables:
        """The variables on all local devices, with precomputed Winograd kernels on a CPU."""
        variables = self.variables
        if resolve_implementation() == "cpu":
            variables = add_precomputed_kernels(variables)
        return devices.replicate_tree(variables, devices.get_local_mesh())

    @functools.cached_property
    def _weights_hash(self) -> str:
        backbone = self.backbone
        weights = map(np.asarray, jax.tree.leaves(self.variables))
        return hash_values(backbone.module, backbone.image_size, backbone.is_bicubic, *weights)

    def resize_images(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Resize images to the input of ``Model.forward``, shape (batch, size, size).

        That is the segmenter's working size for the lung region, and else the first backbone's.
        """
        if self.region.is_lungs:
            return np.array([resize_to_working_size(image) for image in images])
        size, is_bicubic = self.backbone.image_size, self.backbone.is_bicubic
        return np.array([resize_image(image, size, is_bicubic) for image in images])

    def extract_batch_features(self, images: np.ndarray) -> np.ndarray:
        """Return the first backbone's (batch, feature_count) features of its inputs.

        Batches are padded to one shape, so the network is compiled once.
        """
        return _fetch_features(self._dispatch_batches(images), len(images))

    def extract_single_image_features(self, images: np.ndarray) -> np.ndarray:
        """Return ``extract_batch_features(images)`` up to rounding; faster for a single image."""
        return _fetch_features(self._dispatch_single_image(images), len(images))

    def make_inputs(self, region_slice: RegionSlice) -> SliceInputs:
        """Return each backbone's input. Those with equal size and interpolation share an array."""
        specs = [(part.backbone.image_size, part.backbone.is_bicubic) for part in self.parts]
        backbones = {spec: part.backbone for spec, part in zip(specs, self.parts, strict=True)}
        arrays = {spec: region_slice.make_input(backbone) for spec, backbone in backbones.items()}
        return tuple(arrays[spec] for spec in specs)

    def extract_input_features(
        self, inputs: Sequence[SliceInputs], pads_single_image: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the thumbnail and all backbones' features of each slice, without the cache."""
        dispatch = (
            Extractor._dispatch_batches if pads_single_image else Extractor._dispatch_single_image
        )
        part_inputs = map(np.array, zip(*inputs, strict=True))
        pending = list(map(dispatch, self.parts, part_inputs))
        images = (array[0] if self.region.is_lungs else array for array, *_ in inputs)
        thumbnails = np.array([resize_image(image, OOD_THUMBNAIL_SIZE).ravel() for image in images])
        return thumbnails, np.hstack([_fetch_features(batches, len(inputs)) for batches in pending])

    def extract_slice_features(self, data: ScanDataset) -> SliceFeatures:
        """Return all backbones' features for every slice. Raises if a scan is unreadable."""
        validated = validate_dataset(data)
        slices, errors = self.extract_readable_slices(validated)
        raise_on_read_errors(validated, errors)
        return slices

    def extract_readable_slices(
        self, data: ValidatedScans, observer: ScanObserver | None = None
    ) -> tuple[SliceFeatures, ReadErrors]:
        """Return the features of the scans that can be decoded, and the errors of the others.

        ``observer`` is called, in any thread, for each scan whose features were not cached.
        """
        is_batched = len(data) != 1 or data.scans[0].is_volume

        def extract_uncached_features(scans: dict[str, Scan]) -> Iterator[ScanResults]:
            extract = functools.partial(
                self._extract_scan_batch, is_batched, data.preprocessing, observer
            )
            batches = _make_batches(scans, self.batch_size)
            return map_items_with_progress(
                extract, batches, "Extracting features", data.has_volumes
            )

        # The two paths are cached separately, so that no result depends on earlier commands.
        namespace = hash_values(self.fingerprint, is_batched)
        encoded_scans, errors = get_or_compute_values(namespace, data, extract_uncached_features)
        return slice_features.decode_scans(encoded_scans), errors

    def _extract_scan_batch(
        self,
        is_batched: bool,
        preprocessing: Preprocessing,
        observer: ScanObserver | None,
        scans: ScanBatch,
    ) -> ScanResults:
        """Return each scan's encoded features, or its read error."""
        results: ScanResults = {}
        inputs: list[SliceInputs] = []
        slice_indices = {}
        for key, scan in scans:
            try:
                decoded = read_slices(scan, preprocessing)
                slices = self.region.select_slices(scan, decoded)
            except UnreadableImageError as error:
                results[key] = error.reason
                continue
            if observer:
                observer(key, scan, decoded, slices)
            slice_indices[key] = np.array([item.slice_index for item in slices])
            inputs += map_items_in_threads(self.make_inputs, slices)
        if not inputs:
            return results
        extract = functools.partial(self.extract_input_features, pads_single_image=is_batched)
        size = self.batch_size
        batches = [inputs[start : start + size] for start in range(0, len(inputs), size)]
        outputs = zip(*map_items_in_threads(extract, batches), strict=True)
        thumbnails, features = map(np.concatenate, outputs)
        start = 0
        for key, indices in slice_indices.items():
            rows = slice(start, start + len(indices))
            results[key] = slice_features.encode_scan(indices, thumbnails[rows], features[rows])
            start = rows.stop
        return results

    def _dispatch_batches(self, images: np.ndarray) -> list[Array]:
        """Enqueue the transfers and network calls, without waiting for their results."""
        batch_size = get_inference_batch_size(self.backbone)
        mesh = devices.get_local_mesh()
        return [
            self._call_backbone(mesh, self.replicated_variables, pad_rows(batch, batch_size))
            for batch in np.split(images, range(batch_size, len(images), batch_size))
        ]

    def _dispatch_single_image(self, images: np.ndarray) -> list[Array]:
        if len(images) > 1:
            return self._dispatch_batches(images)
        mesh = devices.make_mesh(jax.local_devices()[:1])
        return [self._call_backbone(mesh, self.single_device_variables, images)]

    def _call_backbone(self, mesh: Mesh, variables: Variables, images: np.ndarray) -> Array:
        static_arguments = self.backbone.module, mesh, self.backbone.cpu_chunk_size
        return call_network(extract_sharded_features, static_arguments, variables, images)


def _fetch_features(batches: list[Array], row_count: int) -> np.ndarray:
    """Copy the batches to the host, and drop the padding rows."""
    return np.concatenate(jax.device_get(batches))[:row_count]


def _make_batches(scans: dict[str, Scan], batch_size: int) -> list[ScanBatch]:
    """Group the scans into batches of one volume, or of up to ``batch_size`` images."""
    batches: list[ScanBatch] = [[]]
    for key, scan in scans.items():
        if scan.is_volume:
            batches.insert(len(batches) - 1, [(key, scan)])
        elif len(batches[-1]) < batch_size:
            batches[-1].append((key, scan))
        else:
            batches.append([(key, scan)])
    return list(filter(None, batches))
