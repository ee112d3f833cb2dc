"""Pipeline stages other than the networks: DICOM reading, heat maps and report writing."""

from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pydicom
from pydicom.pixels import apply_modality_lut
from pydicom.uid import CTImageStorage, DigitalXRayImageStorageForPresentation, generate_uid

import covidjax
from covidjax.data.sources.phantoms import make_phantom
from covidjax.report.overlays import write_heatmaps
from experiments.benchmark.timing import Job
from experiments.benchmark.workload import Inputs


def _make_image(modality: str) -> np.ndarray:
    phantom = make_phantom(
        seed=0, patient=0, visit=0, is_diseased=True, modality=modality, size=512
    )
    return phantom.image


def _write_dicom(path: Path, image: np.ndarray, **tags: object) -> None:
    """Write an ``image`` with values in [0, 1] as a 12-bit DICOM file."""
    dataset: Any = pydicom.Dataset()
    dataset.update(tags)
    dataset.set_pixel_data((1400 * image).astype(np.uint16), "MONOCHROME2", bits_stored=12)
    dataset.save_as(path, enforce_file_format=True)


def _read_rescaled_pixels(dataset: pydicom.Dataset) -> np.ndarray:
    return apply_modality_lut(dataset.pixel_array, dataset).astype(np.float32)


def make_radiograph_job(size: int, inputs: Inputs) -> Job:
    """Return a job that reads one DICOM radiograph of ``size`` × ``size`` pixels."""
    file = inputs.scratch_directory / "chest.dcm"
    image = cv2.resize(_make_image("xray"), (size, size))
    _write_dicom(file, image, Modality="DX", SOPClassUID=DigitalXRayImageStorageForPresentation)

    def run_baseline() -> np.ndarray:
        dataset = pydicom.dcmread(file)
        pixels = _read_rescaled_pixels(dataset)
        return (pixels - pixels.min()) / np.ptp(pixels)

    variants = {"function": partial(covidjax.read_image, file)}
    title = f"`read_image` of a {size}² radiograph"
    return Job(title, variants, {"pydicom": run_baseline}, unit_count=1, unit="file")


def write_ct_series(slice_count: int, inputs: Inputs) -> Path:
    """Return the directory of a new DICOM series that is 280 mm long."""
    directory = inputs.scratch_directory / f"series-{slice_count}"
    directory.mkdir()
    tags = {
        "Modality": "CT",
        "SOPClassUID": CTImageStorage,
        "SeriesInstanceUID": generate_uid(),
        "RescaleIntercept": "-1000",
        "RescaleSlope": "1",
        "PixelSpacing": "0.7\\0.7",
        "ImageOrientationPatient": "1\\0\\0\\0\\1\\0",
    }
    image = _make_image("ct")
    for index in range(slice_count):
        position = [0, 0, round(280 * index / slice_count, 2)]
        _write_dicom(directory / f"{index}.dcm", image, ImagePositionPatient=position, **tags)
    return directory


def make_volume_job(slice_count: int, inputs: Inputs) -> Job:
    """Return a job that reads a DICOM CT series. Only covidjax also locates the chest in it."""
    directory = write_ct_series(slice_count, inputs)

    def run_baseline() -> np.ndarray:
        series = list(map(pydicom.dcmread, directory.iterdir()))
        series.sort(key=lambda dataset: dataset.ImagePositionPatient[2])
        slices = map(_read_rescaled_pixels, series)
        # The lung window, from −1350 to 150 Hounsfield units.
        return np.stack([np.clip((hounsfield + 1350) / 1500, 0, 1) for hounsfield in slices])

    variants = {"function": partial(covidjax.read_image, directory)}
    title = f"`read_image` of a CT series of {slice_count}, finding the chest"
    return Job(title, variants, {"pydicom, not finding it": run_baseline}, slice_count, "slice")


def make_heatmaps_job(image_count: int, inputs: Inputs) -> Job:
    model = covidjax.load_model(inputs.prepare_model())
    data = covidjax.load_dataset(inputs.prepare_phantoms(60)).subset(np.arange(image_count))
    predictions = model.predict(data)
    directory = inputs.scratch_directory
    variants = {"function": partial(write_heatmaps, model, data, predictions, directory)}
    title = f"{image_count} heat maps of `fusion`"
    return Job(title, variants, baselines={}, unit_count=image_count, unit="image")


def make_report_job(image_count: int, inputs: Inputs) -> Job:
    evaluation = covidjax.evaluate(inputs.prepare_phantoms(image_count))
    directory = inputs.scratch_directory / "report"
    variants = {"function": partial(covidjax.write_report, evaluation, directory)}
    title = f"`write_report` of {image_count} images"
    return Job(title, variants, baselines={}, unit_count=1, unit="report")
