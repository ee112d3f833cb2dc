"""Predictions for cases, by the stages of ``Model.predict`` but without its cache."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from covidjax.core.threads import count_cores
from covidjax.data.sources.phantoms import make_phantom
from covidjax.features.extractor import SliceInputs
from covidjax.features.regions import Region, RegionSlice
from covidjax.features.slice_features import SliceFeatures
from covidjax.imaging.decoding import UnreadableImageError
from covidjax.imaging.scan import Scan
from covidjax.imaging.verification import verify_scan
from covidjax.inference.model import Model
from covidjax.segmentation.segmenter import WORKING_SIZE, segment_images
from covidjax.serving.batcher import Batcher
from covidjax.serving.cases import Case
from covidjax.serving.limits import report_internal_error
from covidjax.serving.schemas import Prediction, SliceScore

IMAGE_THREADS_PER_CORE = 8  # most of them wait for a batch
MAX_QUEUED_CASES = 8  # per caller
VOLUME_THREAD_COUNT = 2  # each holds a decoded volume
WARM_SLICE_COUNTS = (1, 64, 128)  # the head's padded shapes, up to those of a long chest CT scan


def make_sample_slice(region: Region) -> RegionSlice:
    """Return a synthetic slice of ``region`` to compile programs with, and compile its own."""
    image, _, lung_mask = make_phantom(0, 0, 0, is_diseased=False, size=WORKING_SIZE)
    if region.segmenter_variables is None:
        return RegionSlice(0, image)
    segment_images([image], region.segmenter_variables)
    return RegionSlice(0, image, image, lung_mask.astype(np.float32))


class Scorer:
    """Decodes cases in thread pools, and extracts their features in shared batches."""

    def __init__(self, model: Model) -> None:
        assert model.extractor is not None
        self._model = model
        self._extractor = model.extractor
        batch_size = self._extractor.batch_size
        # On a CPU, padding rows cost as much as real ones, so only full batches are formed.
        is_cpu = jax.default_backend() == "cpu"
        self._batcher = Batcher(
            self._extract_batch,
            max_size=batch_size,
            min_size=batch_size if is_cpu else 2,
            thread_count=count_cores() if is_cpu else 1,
        )
        # Separate pools, so that an image never waits for a volume.
        self._image_pool = ThreadPoolExecutor(IMAGE_THREADS_PER_CORE * count_cores())
        self._volume_pool = ThreadPoolExecutor(VOLUME_THREAD_COUNT)
        # This bounds the memory of full-size images. The pool's other threads wait for a batch.
        self._image_semaphore = threading.Semaphore(count_cores() + 1)

    def compile_programs(self) -> None:
        """Run every shape once: the backbones on one image and on a batch, and the head."""
        inputs = self._extractor.make_inputs(make_sample_slice(self._extractor.region))
        self._extract_batch([inputs, inputs])
        rows = self._extract_batch([inputs])
        for slice_count in WARM_SLICE_COUNTS:
            self._classify_scan("", rows * slice_count, list(range(slice_count)))

    def score_cases(self, cases: Iterable[Case]) -> Iterator[Prediction]:
        """Yield the predictions in order. Only a few are queued, so that callers take turns."""
        pending: collections.deque[Future[Prediction]] = collections.deque()
        for case in cases:
            pool = self._volume_pool if case.scan.is_volume else self._image_pool
            pending.append(pool.submit(self._score_case, case))
            if len(pending) >= MAX_QUEUED_CASES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        """Cancel the queued cases, and wait for the running ones."""
        for pool in (self._image_pool, self._volume_pool):
            pool.shutdown(cancel_futures=True)
        self._batcher.close()

    def _score_case(self, case: Case) -> Prediction:
        if case.error:
            return Prediction(name=case.name, error=case.error)
        try:
            with contextlib.nullcontext() if case.scan.is_volume else self._image_semaphore:
                inputs = self._read_inputs(case.scan)
            rows = self._batcher.compute_results(list(inputs.values()))
            return self._classify_scan(case.name, rows, list(inputs))
        except UnreadableImageError as error:
            return Prediction(name=case.name, error=error.reason)
        except Exception as error:  # the other cases must still be scored
            return Prediction(name=case.name, error=report_internal_error(error))

    def _read_inputs(self, scan: Scan) -> dict[int, SliceInputs]:
        """Return the backbones' inputs by slice index."""
        verify_scan(scan)
        slices = self._extractor.region.read_slices(scan, self._model.preprocessing)
        return {item.slice_index: self._extractor.make_inputs(item) for item in slices}

    def _extract_batch(self, inputs: list[SliceInputs]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each slice's thumbnail and features."""
        return list(zip(*self._extractor.extract_input_features(inputs), strict=True))

    def _classify_scan(
        self, name: str, rows: list[tuple[np.ndarray, np.ndarray]], slice_indices: list[int]
    ) -> Prediction:
        thumbnails, features = (np.array(a, np.float32) for a in zip(*rows, strict=True))
        scan_indices = np.zeros(len(rows), int)
        slices = SliceFeatures(features, thumbnails, scan_indices, np.array(slice_indices))
        scores = self._model.score_slices(slices)
        slice_scores = []
        if suspicious_slice := scores.slice_numbers.item():
            _, probabilities, _, numbers = self._model.score_slices(slices, should_pool=False)
            slice_scores = [
                SliceScore(slice=number, probabilities=self._name_probabilities(values))
                for number, values in zip(numbers.tolist(), probabilities, strict=True)
            ]
        return Prediction(
            name=name,
            prediction=self._model.predict_class_names(scores.probabilities).item(),
            probabilities=self._name_probabilities(scores.probabilities[0]),
            unfamiliar=scores.is_unfamiliar.item(),
            suspicious_slice=suspicious_slice or None,
            slices=slice_scores,
        )

    def _name_probabilities(self, probabilities: np.ndarray) -> dict[str, float]:
        return dict(zip(self._model.classes, probabilities.tolist(), strict=True))
