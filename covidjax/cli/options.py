"""The options that commands and experiments share."""

import csv
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from covidjax.errors import InputError

if TYPE_CHECKING:
    from covidjax.data.read_options import ReadOptions

Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="Class directories, a manifest, a feature table or a public dataset's name.",
    ),
]
Features = Annotated[
    str | None, Option(help="A backbone, such as dcnet, or frozen ones: resnet18+dinov2+radiomics.")
]
Head = Annotated[
    str | None, Option(help="The classifier, such as kernel, bagged-dln, ridge, rvfl or ccbls.")
]
HeadOptions = Annotated[
    list[str] | None,
    Option(
        "--head-option",
        metavar="NAME=VALUE",
        help="A setting of the head, such as n_hidden=200 or penalty=1,10,100. Repeatable.",
    ),
]
Epochs = Annotated[
    int | None, Option(help="The maximum number of epochs. Pretrained backbones default to 0.")
]
Weights = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]PATH",
        help="Pretrained weights for one backbone: a hub name, directory or file. Repeatable.",
    ),
]
Region = Annotated[
    str | None,
    Option(metavar="lungs|image", help="What the model sees. Default: the method's own."),
]
Seed = Annotated[int, Option(help="The seed of all random draws.")]
Positive = Annotated[str | None, Option(help="The positive class, if it is not named like COVID.")]
Sensitivity = Annotated[
    float | None, Option(help="Choose the threshold that reaches this sensitivity, such as 0.95.")
]
METHOD_HELP = "fusion (the default), bddln, blcov, dcnet-s, dcnet-e, dcnet-r or mdabn."

_ReadOption = functools.partial(Option, rich_help_panel="Reading the data")
Columns = Annotated[
    list[str] | None,
    _ReadOption(
        "--column", help="The manifest's name or number for a standard column: label=Result."
    ),
]
LabelMap = Annotated[
    list[str] | None,
    _ReadOption(
        metavar="PATTERN=CLASS",
        help="Rename labels. * is a wildcard, the first match wins, and PATTERN= drops rows.",
    ),
]
Where = Annotated[
    list[str] | None,
    _ReadOption(metavar="COLUMN=VALUE,...", help="Keep only the rows with one of these values."),
]
ImageDirectory = Annotated[
    Path | None,
    _ReadOption(metavar="DIR", help="Where a manifest's files are, if they are not beside it."),
]
PatientFrom = Annotated[
    str | None, _ReadOption(metavar="REGEX", help="Extract patient ids from file names.")
]
Window = Annotated[
    str | None,
    _ReadOption(help="The CT window: lung (default), mediastinum, bone or CENTER,WIDTH."),
]
PixelRange = Annotated[
    str | None,
    _ReadOption(
        metavar="LOW,HIGH", help="The stored values of black and white; overrides inferred units."
    ),
]
SkipUnreadable = Annotated[
    bool, _ReadOption("--skip-unreadable", help="Drop files that cannot be read, and continue.")
]


def _parse_assignments(texts: list[str] | None, flag: str, expected: str) -> dict[str, str]:
    """Parse the KEY=VALUE values of ``flag``. The error message shows the ``expected`` form."""
    values = {}
    for text in texts or ():
        key, _, value = text.partition("=")
        if not value:
            raise InputError(f"{flag} must be {expected}; got {text!r}.")
        values[key.strip().lower()] = value
    return values


def parse_head_options(texts: HeadOptions) -> dict[str, str]:
    values = _parse_assignments(texts, "--head-option", "NAME=VALUE, such as n_hidden=200")
    return {name.replace("-", "_"): value for name, value in values.items()}


def _parse_label_map(label_map: list[str] | None) -> dict[str, str]:
    """Parse the PATTERN=CLASS values of ``--label-map``."""
    classes: dict[str, str] = {}
    for text in label_map or ():
        pattern, separator, name = text.rpartition("=")
        if not separator:
            raise InputError(f"--label-map must be PATTERN=CLASS, such as 1=COVID; got {text!r}.")
        classes.setdefault(pattern.strip(), name.strip())
    return classes


def _parse_where(where: list[str] | None) -> dict[str, list[str]]:
    """Parse the COLUMN=VALUE,... values of ``--where``. A value with a comma is in quotes."""
    filters: dict[str, list[str]] = {}
    for text in where or ():
        column, separator, values = text.partition("=")
        if not (column and separator):
            raise InputError(f"--where must be COLUMN=VALUE, such as view=PA,AP; got {text!r}.")
        cells = next(csv.reader([values], skipinitialspace=True)) or [""]
        filters.setdefault(column.strip(), []).extend(cells)
    return filters


def parse_read_options(
    columns: Columns = None,
    label_map: LabelMap = None,
    where: Where = None,
    image_directory: ImageDirectory = None,
    patient_from: PatientFrom = None,
    window: Window = None,
    pixel_range: PixelRange = None,
    skip_unreadable: SkipUnreadable = False,
) -> "ReadOptions":
    """Validate the flags that control how data is read."""
    from covidjax.data import read_options

    return read_options.ReadOptions(
        columns=_parse_assignments(columns, "--column", "COLUMN=NAME, such as label=Result"),
        label_map=_parse_label_map(label_map),
        where=read_options.parse_where(_parse_where(where)),
        image_directory=read_options.parse_image_directory(image_directory),
        patient_from=patient_from,
        window=read_options.parse_window(window),
        pixel_range=read_options.parse_pixel_range(pixel_range),
        skip_unreadable=skip_unreadable,
    )


def with_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of ``parse_read_options``, as its parameter ``read_options``."""
    flags = inspect.signature(parse_read_options).parameters
    parameters = dict(inspect.signature(command).parameters)
    del parameters["read_options"]

    def run_command(**arguments: Any) -> None:
        read_options = parse_read_options(**{name: arguments.pop(name) for name in flags})
        command(**arguments, read_options=read_options)

    # Typer builds a command from its function's docstring and signature.
    run_command.__doc__ = command.__doc__
    signature = inspect.Signature([*parameters.values(), *flags.values()])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    return run_command
