"""The jobs that users wait for most, each in a new process, against a script or a release."""

import json
import logging
import os
from functools import partial
from pathlib import Path

import jax
import numpy as np

import covidjax
from covidjax.data.dataset import Dataset
from covidjax.features.extractor import Extractor
from covidjax.features.network import extract_features
from covidjax.inference.methods import resolve_method
from experiments.benchmark import peer_scripts
from experiments.benchmark.commands import run_command, run_module
from experiments.benchmark.stages import write_ct_series
from experiments.benchmark.timing import Accuracy, Implementations, Job
from experiments.benchmark.workload import Inputs, load_training_data

logger = logging.getLogger(__name__)

RELEASE_FEATURES = "resnet18-texture+dinov2-texture"  # the default of version 0.2.0
run_script = partial(run_module, peer_scripts.__name__)


def make_cold_evaluate_job(uses_release_networks: bool, inputs: Inputs) -> Job:
    """Return ``evaluate`` on an empty cache, against a script on 0.2.0's networks or on its own."""
    source, data = _load_images(inputs)
    manifest = inputs.scratch_directory / "script.csv"
    data.rows.assign(path=data.files, patient=data.patient_indices).to_csv(manifest, index=False)
    method = resolve_method(data, features=RELEASE_FEATURES if uses_release_networks else None)
    assert method.frozen_extractor is not None
    onnx_files = _export_networks(method.frozen_extractor, uses_release_networks, inputs)

    def run_evaluate_command() -> Accuracy:
        run_command(inputs, "evaluate", source, "--split", "patient", output_name="e")
        metrics = json.loads((inputs.scratch_directory / "command/out/e/metrics.json").read_bytes())
        return Accuracy(metrics["methods"]["fusion"]["accuracy"]["value"])

    def run_baseline() -> Accuracy:
        return Accuracy(run_script("cross_validate_images", manifest, *onnx_files))

    name = (
        "script on two whole-image networks" if uses_release_networks else "script, same networks"
    )
    title = f"`evaluate` on {data.name}, empty cache"
    return Job(title, {"command": run_evaluate_command}, {name: run_baseline}, 1, "run", True)


def make_warm_evaluate_job(inputs: Inputs) -> Job:
    source, data = _load_images(inputs)
    arguments = "evaluate", source, "--split", "patient"
    command = partial(run_command, inputs, *arguments, output_name="e", clear_cache=False)
    baselines = _make_release_baselines(inputs, *arguments, clear_cache=False)
    variants: Implementations = {"command": command}
    for fill_cache in (*variants.values(), *baselines.values()):
        fill_cache()
    title = f"`evaluate` on {data.name}, warm cache"
    return Job(title, variants, baselines, 1, "run", is_subprocess=True)


def make_demo_job(inputs: Inputs) -> Job:
    variants = {"command": partial(run_command, inputs, "demo", output_name="demo")}
    baselines = _make_release_baselines(inputs, "demo", clear_cache=True)
    return Job("`demo`, empty cache", variants, baselines, 1, "run", is_subprocess=True)


def make_series_job(slice_count: int, inputs: Inputs) -> Job:
    """Return a job that predicts a new DICOM series, with the compiled code cached."""
    directory, model = write_ct_series(slice_count, inputs), inputs.prepare_model()
    slice_numbers = covidjax.load_model(model).predict(directory, per="slice")["slice"]
    arguments = "predict", model, directory
    run_predict_command = partial(run_command, inputs, *arguments, output_name="p.csv")
    run_predict_command()

    def predict_uncached_series() -> None:
        with (directory / "0.dcm").open("r+b") as file:
            file.write(os.urandom(8))  # the preamble changes the hash, but not the pixels
        run_predict_command(clear_cache=False)

    script_arguments = "predict_series", directory, inputs.prepare_onnx_file(), *slice_numbers
    baselines = {"pydicom and ONNX Runtime": partial(run_script, *script_arguments)}
    title = f"`predict` on a DICOM series of {slice_count} slices"
    return Job(title, {"command": predict_uncached_series}, baselines, 1, "run", is_subprocess=True)


def make_estimator_job(inputs: Inputs) -> Job:
    """Return a job that imports ``ELMClassifier`` and cross-validates it, with nothing cached."""
    features, labels, source_name = load_training_data(inputs)
    table = inputs.scratch_directory / "table.npz"
    np.savez(table, features=features, labels=labels)

    def cross_validate_table(library: str) -> Accuracy:
        return Accuracy(run_script("cross_validate_table", table, library))

    return Job(
        title=f"Import and `cross_val_score` of an ELM ({source_name})",
        variants={"estimator": partial(cross_validate_table, "covidjax")},
        baselines={"`RidgeClassifierCV`": partial(cross_validate_table, "scikit-learn")},
        unit_count=1,
        unit="run",
        is_subprocess=True,
    )


def _load_images(inputs: Inputs) -> tuple[Path, Dataset]:
    source = (inputs.images_path or inputs.prepare_phantoms(300)).resolve()
    return source, covidjax.load_dataset(source)


def _export_networks(extractor: Extractor, is_whole_image: bool, inputs: Inputs) -> list[Path]:
    """Write each backbone for a resized whole image, or else all of ``extractor``."""
    from covidjax.export.conversion import convert_function
    from covidjax.export.graphs import convert_extractor

    def extract_part_features(part: Extractor, images: jax.Array) -> dict[str, jax.Array]:
        return {"features": extract_features(part.backbone.module, part.variables, images)}

    size = peer_scripts.IMAGE_SIZE
    images = jax.ShapeDtypeStruct((1, size, size), np.float32)
    graphs = (
        [
            convert_function(partial(extract_part_features, p), {"images": images})
            for p in extractor.parts
        ]
        if is_whole_image
        else [convert_extractor(extractor)]
    )
    files = [inputs.scratch_directory / f"network-{index}.onnx" for index in range(len(graphs))]
    for file, graph in zip(files, graphs, strict=True):
        file.write_bytes(graph.SerializeToString())
    return files


def _make_release_baselines(
    inputs: Inputs, *arguments: object, clear_cache: bool
) -> Implementations:
    """Return the command as run by the checkout in ``COVIDJAX_RELEASE``, with its own cache."""
    if not (checkout := os.environ.get("COVIDJAX_RELEASE")):
        logger.warning("Skipping version 0.2.0: COVIDJAX_RELEASE is not set. See docs/speed.md.")
        return {}
    release_inputs = inputs._replace(scratch_directory=inputs.scratch_directory / "release")
    command = partial(run_command, release_inputs, *arguments, output_name="out")
    return {"version 0.2.0": partial(command, clear_cache=clear_cache, checkout=Path(checkout))}
