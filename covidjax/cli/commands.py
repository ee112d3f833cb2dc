"""The subcommands. Each imports its dependencies when it runs, so that ``--help`` is fast."""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich
import typer
from typer import Argument, Option

import covidjax
from covidjax.cli import export_command, options, runner, serve_command

if TYPE_CHECKING:
    from covidjax.data.read_options import ReadOptions
    from covidjax.evaluation.result import Evaluation

logger = logging.getLogger(__name__)
MASK_OUTPUT_KIND = "set of lung masks"  # stored in the output manifest
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"covidjax {covidjax.__version__}")
        raise typer.Exit


@app.callback()
def _configure_process(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Distribute the work over a cluster job's hosts.")
    ] = False,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Without a cluster: the primary host.")
    ] = None,
    hosts: Annotated[int | None, Option(help="Without a cluster: the number of hosts.")] = None,
    rank: Annotated[int | None, Option(help="Without a cluster: this host's index.")] = None,
) -> None:
    """From chest X-rays or CT scans to a COVID-19 classifier and a report. Research use only."""
    runner.configure_compilation_cache()
    if distributed or (coordinator, hosts, rank) != (None, None, None):
        from covidjax.runtime.distributed import initialize_hosts

        initialize_hosts(coordinator, hosts, rank)


@app.command("demo")
def run_demo_command(
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/demo"),
    patients: Annotated[int, Option(min=20, help="The number of patients to simulate.")] = 300,
    epochs: Annotated[int | None, Option(help="The maximum number of epochs.")] = None,
) -> None:
    """Train and evaluate on synthetic X-rays, with no download."""
    from covidjax.report.html import write_evaluation_files
    from covidjax.storage.atomic_write import write_directory_atomically

    with write_directory_atomically(out, "demo") as staging:
        manifest = covidjax.write_phantoms(staging / "phantoms", patients)
        model = covidjax.train(manifest, "bddln", features="bddln-mini", epochs=epochs)
        model.save(staging / "model")
        evaluation = covidjax.evaluate(manifest, model=model)
        write_evaluation_files(evaluation, staging)
    _print_evaluation(evaluation, out)
    logger.info(
        "For your own scans, with a subdirectory per class: covidjax evaluate scans/ --out report/"
    )
    arguments = [str(out / "model"), str(out / "phantoms" / manifest.name)]
    print("To go through the cases in a viewer:", shlex.join(["covidjax", "serve", *arguments]))


@app.command("train")
@options.with_read_options
def run_train_command(
    data: options.Data,
    out: Annotated[Path, Option(help="The directory to save the model in.")],
    method: Annotated[str | None, Option(help=options.METHOD_HELP)] = None,
    features: options.Features = None,
    head: options.Head = None,
    head_options: options.HeadOptions = None,
    epochs: options.Epochs = None,
    weights: options.Weights = None,
    region: options.Region = None,
    seed: options.Seed = 0,
    positive: options.Positive = None,
    sensitivity: options.Sensitivity = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Train a model and save it. After an interruption, the same command resumes."""
    from covidjax.data.loading import load_dataset_with_options
    from covidjax.storage.atomic_write import check_output_directory

    check_output_directory(out, "model")
    model = covidjax.train(
        load_dataset_with_options(data, read_options),
        method,
        features=features,
        head=head,
        head_options=options.parse_head_options(head_options),
        epochs=epochs,
        weights=weights,
        region=region,
        seed=seed,
        positive=positive,
        sensitivity=sensitivity,
    )
    model.save(out)
    logger.info("Saved the model in %s.", out)


@app.command("predict")
def run_predict_command(
    model_directory: Annotated[Path, Argument(metavar="MODEL", help="A saved model.")],
    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUT...", help="Scans, directories, manifests or a feature table."),
    ],
    out: Annotated[Path | None, Option(help="A CSV file. Default: standard output.")] = None,
    per: Annotated[str, Option(help="One row per scan, slice or study.")] = "scan",
    report: Annotated[Path | None, Option(help="An HTML case sheet to write.")] = None,
    heatmaps: Annotated[Path | None, Option(help="A directory to write heat maps to.")] = None,
    explain: Annotated[
        str | None, Option(help="The class that --heatmaps show. Default: the predicted one.")
    ] = None,
    columns: options.Columns = None,
    where: options.Where = None,
    image_directory: options.ImageDirectory = None,
) -> None:
    """Classify scans, with one output row each. Exits with status 1 if some get no class."""
    from covidjax.cli.prediction_outputs import PredictionOutputs
    from covidjax.data.loading import load_inputs

    if explain and not heatmaps:
        raise covidjax.InputError(f"--explain {explain} applies to heat maps. Add --heatmaps DIR.")
    outputs = PredictionOutputs.from_options(out, report, heatmaps, per)
    read_options = options.parse_read_options(columns, where=where, image_directory=image_directory)
    model = covidjax.load_model(model_directory)
    data = load_inputs(inputs, model.card["feature_names"] or (), read_options)
    table = model.predict(data, per)
    outputs.write_predictions(model, data, table, explain)
    if unfamiliar_count := table["unfamiliar"].sum():
        message = "%d of %d inputs are unlike the training data; see the column 'unfamiliar'."
        logger.warning(message, unfamiliar_count, len(table))
    unreadable = table[table["error"] != ""]
    if len(unreadable):
        raise covidjax.InputError(
            f"{len(unreadable)} of {len(table)} inputs have no prediction; see the column 'error'. "
            f"The first is {unreadable['path'].iloc[0]}: {unreadable['error'].iloc[0]}"
        )


@app.command("evaluate")
@options.with_read_options
def run_evaluate_command(
    data: options.Data,
    out: Annotated[Path, Option(help="The directory to write the report to.")],
    method: Annotated[
        str | None, Option(help=f"Comma-separated methods: {options.METHOD_HELP}")
    ] = None,
    model: Annotated[
        list[Path] | None,
        Option(help="Test this saved model instead. Repeat it to compare models."),
    ] = None,
    external: Annotated[
        list[Path] | None,
        Option(metavar="DATA", help="Also train on all of DATA, and test on this set. Repeatable."),
    ] = None,
    split: Annotated[
        str | None, Option(help="patient, image, given or source. Default: given, else patient.")
    ] = None,
    by: Annotated[list[str] | None, Option(help="A column for subgroup results.")] = None,
    folds: Annotated[int | None, Option(help="The number of folds. Default: 5.")] = None,
    fold_column: Annotated[
        str | None, Option(metavar="NAME", help="Use the folds in this column, or in a folds.csv.")
    ] = None,
    repeats: Annotated[
        int | None, Option(help="Repeat with this many seeds, for a mean and a deviation.")
    ] = None,
    features: options.Features = None,
    head: options.Head = None,
    head_options: options.HeadOptions = None,
    epochs: options.Epochs = None,
    weights: options.Weights = None,
    region: options.Region = None,
    seed: options.Seed = 0,
    positive: options.Positive = None,
    sensitivity: options.Sensitivity = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Cross-validate methods, or test saved models, on held-out patients and on external sets."""
    from covidjax.storage.atomic_write import check_output_directory

    check_output_directory(out, "report")
    evaluation = covidjax.evaluate(
        data,
        [name.strip() for name in method.split(",")] if method else None,
        model=model or None,
        external=external or (),
        split=split,
        folds=folds,
        fold_column=fold_column,
        repeats=repeats,
        by=by or (),
        features=features,
        head=head,
        head_options=options.parse_head_options(head_options),
        epochs=epochs,
        weights=weights,
        region=region,
        seed=seed,
        positive=positive,
        sensitivity=sensitivity,
        read_options=read_options,
    )
    covidjax.write_report(evaluation, out)
    _print_evaluation(evaluation, out)


@app.command("audit")
@options.with_read_options
def run_audit_command(
    data: options.Data,
    out: Annotated[Path, Option(help="The directory to write the report to.")],
    method: Annotated[
        str | None,
        Option(help="Also run this method with the image center occluded, and split by image."),
    ] = None,
    features: options.Features = None,
    head: options.Head = None,
    epochs: options.Epochs = None,
    weights: options.Weights = None,
    region: options.Region = None,
    seed: options.Seed = 0,
    *,
    read_options: "ReadOptions",
) -> None:
    """Check a dataset for duplicates, data leakage and shortcuts outside the lungs."""
    from covidjax.data.loading import load_dataset_with_options
    from covidjax.report.terminal_tables import format_audit_summary
    from covidjax.storage.atomic_write import check_output_directory

    check_output_directory(out, "report")
    dataset = load_dataset_with_options(data, read_options)
    audit = covidjax.audit(
        dataset,
        method,
        features=features,
        head=head,
        epochs=epochs,
        weights=weights,
        region=region,
        seed=seed,
    )
    covidjax.write_report(audit, out)
    rich.print(format_audit_summary(audit.results))
    logger.info("The report is %s.", out / "report.html")


@app.command("embed")
@options.with_read_options
def run_embed_command(
    data: options.Data,
    out: Annotated[Path, Option(help="The .npz file to write.")],
    features: options.Features = None,
    weights: options.Weights = None,
    region: Annotated[
        str | None,
        Option(metavar="lungs|image", help="What the features describe. Default: image."),
    ] = None,
    model: Annotated[Path | None, Option(help="Use this saved model's extractor.")] = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Write each scan's features, with its label and patient, as a feature table."""
    from covidjax.data.loading import load_dataset_with_options

    dataset = load_dataset_with_options(data, read_options, labelled=False)
    table = covidjax.embed(dataset, features, weights=weights, region=region, model=model, out=out)
    logger.info("Wrote %s, with %s.", out, table.describe())


@app.command("segment")
def run_segment_command(
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Scans, directories or manifests.")
    ],
    out: Annotated[Path, Option(help="The directory to write the masks and masks.csv to.")],
    columns: options.Columns = None,
    where: options.Where = None,
    image_directory: options.ImageDirectory = None,
    pixel_range: options.PixelRange = None,
) -> None:
    """Write a lung mask for each scan. Exits with status 1 if some scans get none."""
    from covidjax.data.dataset import ScanDataset
    from covidjax.data.loading import load_inputs
    from covidjax.runtime.distributed import run_on_primary_host
    from covidjax.segmentation.segment import write_lung_masks
    from covidjax.storage import atomic_write

    atomic_write.check_output_directory(out, MASK_OUTPUT_KIND)
    read_options = options.parse_read_options(columns, where=where, image_directory=image_directory)
    data = load_inputs(inputs, options=read_options)
    data = covidjax.load_dataset(data, pixel_range=pixel_range, labelled=False)
    if not isinstance(data, ScanDataset):
        raise covidjax.InputError(f"INPUT must be scans, got the feature table {inputs[0]}.")

    def write_outputs() -> list[str]:
        with atomic_write.write_directory_atomically(out, MASK_OUTPUT_KIND) as staging:
            table = write_lung_masks(data, staging, out)
            atomic_write.write_csv(table, staging / "masks.csv")
        return [f"{path}: {error}" for path, error in table[["path", "error"]].to_numpy() if error]

    errors = run_on_primary_host(write_outputs)
    logger.info("Wrote %d masks to %s.", len(data) - len(errors), out)
    if errors:
        raise covidjax.InputError(
            f"{len(errors)} of {len(data)} inputs have no mask; see the column 'error' in "
            f"{out / 'masks.csv'}. The first is {errors[0]}"
        )


app.command("export")(export_command.run_export_command)
app.command("serve")(serve_command.run_serve_command)


@app.command("datasets")
def run_datasets_command(
    name: Annotated[str | None, Argument(help="A dataset to prepare.")] = None,
    source_directory: Annotated[
        Path | None, Option("--from", help="A directory with its files, instead of a download.")
    ] = None,
) -> None:
    """List the public datasets that DATA can name, or prepare one."""
    if name:
        from covidjax.data.sources.public_datasets import prepare_public_dataset

        prepare_public_dataset(name, source_directory)
        logger.info("Prepared %s. Pass that name as DATA.", name)
    elif source_directory:
        raise covidjax.InputError(
            f"--from {source_directory} needs a dataset name: covidjax datasets NAME --from DIR."
        )
    else:
        _print_catalog()


@app.command("cache")
def run_cache_command(
    clear: Annotated[
        bool, Option("--clear", help="Delete every entry that can be recomputed.")
    ] = False,
) -> None:
    """Show the cache's location and size, or clear it."""
    from covidjax.storage import cache

    if clear:
        cache.clear_cache()
    used_gigabytes = cache.get_cache_size() / 1e9
    max_gigabytes = cache.get_size_limit() / 1e9
    print(f"{cache.get_cache_directory()}: {used_gigabytes:.2f} of {max_gigabytes:g} GB")


def _print_catalog() -> None:
    from covidjax.data.sources.catalog import CATALOG

    for name, entry in CATALOG.items():
        command = f"covidjax datasets {name} --from DIR"
        print(f"{name}: {entry.content}")
        print(f"  Source:   {entry.source}")
        print(f"  Terms:    {entry.terms}")
        print(f"  Cite:     {entry.citation}")
        print(f"  Prepared: {'on first use' if entry.downloads else command}\n")
    print("tfds:NAME: any image-classification dataset prepared with tensorflow-datasets")


def _print_evaluation(evaluation: "Evaluation", output_directory: Path) -> None:
    from covidjax.report.terminal_tables import format_evaluation_summary

    rich.print(format_evaluation_summary(evaluation.metrics))
    logger.info("The report is %s.", output_directory / "report.html")
