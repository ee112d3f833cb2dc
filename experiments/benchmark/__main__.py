"""``python -m experiments.benchmark [NAME...] [--json FILE]``"""

import fnmatch
import json
import logging
import os
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import jax
import rich
import typer
from rich.table import Table
from typer import Argument, Option

from covidjax.cli import runner
from covidjax.errors import get_registry_entry
from covidjax.storage.atomic_write import check_output_file, write_file_atomically
from covidjax.training.provenance import get_library_versions
from experiments.benchmark import (
    bddln,
    closed_form,
    commands,
    large_inputs,
    networks,
    radiomics,
    serving,
    speed_page,
    stages,
    targets,
)
from experiments.benchmark.timing import BenchmarkResult, Job, JobFactory, run_benchmark
from experiments.benchmark.workload import Inputs

logger = logging.getLogger("experiments.benchmark")


def _bind_sizes(
    name: str, make_job: Callable[[int, Inputs], Job], *sizes: int
) -> dict[str, JobFactory]:
    """Return a job factory for each of ``sizes``, under the key ``<name>-<size>``."""
    return {f"{name}-{size}": partial(make_job, size) for size in sizes}


# The waits that users have. The speed page lists only these.
USER_JOB_FACTORIES: dict[str, JobFactory] = {
    "evaluate-cold": partial(targets.make_cold_evaluate_job, True),
    "evaluate-cold-same": partial(targets.make_cold_evaluate_job, False),
    "evaluate-warm": targets.make_warm_evaluate_job,
    "demo": targets.make_demo_job,
    **_bind_sizes("series", targets.make_series_job, 300, 1000),
    **_bind_sizes("serve", serving.make_upload_job, 1, 8),
    "serve-load": serving.make_load_job,
    "estimator": targets.make_estimator_job,
    "radiomics-embed": radiomics.make_embed_job,
    "resnet18-training": partial(networks.make_training_job, "resnet18"),
    "mdabn-training": partial(networks.make_training_job, "mdabn"),
    **_bind_sizes("table", partial(large_inputs.make_table_job, False), 20_000, 100_000),
    **_bind_sizes("table-skewed", partial(large_inputs.make_table_job, True), 20_000, 100_000),
    **_bind_sizes("duplicates", large_inputs.make_duplicates_job, 20_000, 100_000),
}
JOB_FACTORIES: dict[str, JobFactory] = USER_JOB_FACTORIES | {
    "matmul": closed_form.make_matmul_job,
    "bddln-fit": bddln.make_single_fit_job,
    "bddln-seeds": bddln.make_hundred_seeds_job,
    "bddln-seeds-1000": bddln.make_thousand_seeds_job,
    "elm": partial(closed_form.make_single_layer_job, kind="elm", is_leave_out=False),
    "rvfl": partial(closed_form.make_single_layer_job, kind="rvfl", is_leave_out=False),
    "elm-leave-out": partial(closed_form.make_single_layer_job, kind="elm", is_leave_out=True),
    "ccbls-grid": closed_form.make_ccbls_grid_job,
    **_bind_sizes("radiomics", radiomics.make_features_job, 256, 512),
    "resnet18-inference": partial(networks.make_inference_job, "resnet18", 128),
    "mdabn-inference": partial(networks.make_inference_job, "mdabn", 512),
    **_bind_sizes("dinov2", partial(networks.make_inference_job, "dinov2"), 4, 64),
    **_bind_sizes("alexnet", partial(networks.make_inference_job, "dcnet"), 8, 128),
    **_bind_sizes("dicom", stages.make_radiograph_job, 512, 4096),
    **_bind_sizes("volume", stages.make_volume_job, 50, 500),
    **_bind_sizes("heatmaps", stages.make_heatmaps_job, 2, 32),
    **_bind_sizes("report", stages.make_report_job, 60, 600),
    **_bind_sizes("pngs", commands.make_resnet_predict_job, 1, 1000),
    **{
        f"{command}-{image_count}": partial(commands.make_command_job, command, image_count)
        for command in commands.OUTPUT_NAMES
        for image_count in (60, 600)
    },
    **_bind_sizes("scale", commands.make_scaling_job, 2000, 5000, 20000),
}


def main(
    names: Annotated[
        list[str] | None, Argument(help=f"Names or glob patterns of: {', '.join(JOB_FACTORIES)}")
    ] = None,
    data: Annotated[Path | None, Option(help="The B-DDLN authors' feature table.")] = None,
    images: Annotated[
        Path | None, Option(help="Labeled scans for evaluate-cold and -warm.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Timed calls of each implementation.")] = 3,
    json_file: Annotated[Path | None, Option("--json", help="A file for the results.")] = None,
    docs: Annotated[Path | None, Option(exists=True, help="A speed page to update.")] = None,
) -> None:
    """Time covidjax against its baselines. Run it on an otherwise idle machine."""
    factories = _select_job_factories(names or ["*"])
    output_file = check_output_file(json_file, ".json") if json_file else None
    results = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["COVIDJAX_CACHE"] = str(Path(scratch_directory, "cache"))
        inputs = Inputs(Path(scratch_directory), features_path=data, images_path=images)
        for name, make_job in factories.items():
            jax.clear_caches()  # so that each job shows its full compile time
            results[name] = run_benchmark(make_job(inputs), repeats)
            _print_result(name, results[name])
            if docs and name in USER_JOB_FACTORIES:
                speed_page.update_page(docs, {name: results[name]}, list(USER_JOB_FACTORIES))
    if output_file:
        _write_results(output_file, results)
    if data is None:
        logger.info("For real features: python -m experiments.benchmark --data bddln-features/")


def _select_job_factories(patterns: list[str]) -> dict[str, JobFactory]:
    """Return the factories whose names match ``patterns``. A pattern without a match raises."""
    factories = {}
    for pattern in patterns:
        for name in fnmatch.filter(JOB_FACTORIES, pattern) or [pattern]:
            factories[name] = get_registry_entry(JOB_FACTORIES, name, "benchmark")
    return factories


def _print_result(name: str, result: BenchmarkResult) -> None:
    # The first two columns, the name and the job, go into the title.
    title = f"{name}: {result['title']}, per {result['unit']}"
    table = Table(*speed_page.COLUMNS[2:], title=title)
    for row in speed_page.format_rows(name, result):
        table.add_row(*row[2:])
    rich.print(table)


def _write_results(output_file: Path, results: dict[str, BenchmarkResult]) -> None:
    machine = {"cpu": platform.machine(), "cores": os.cpu_count(), "on": jax.default_backend()}
    report = {"benchmarks": results, "machine": machine, "versions": get_library_versions()}
    with write_file_atomically(output_file) as staging_path:
        staging_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
