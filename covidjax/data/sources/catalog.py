"""The catalog of public datasets: their sources, their terms, and a reader for each."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from covidjax.data.dataset import Dataset, ScanDataset
from covidjax.data.sources import feature_table
from covidjax.data.sources.class_directories import find_images
from covidjax.data.sources.manifest import read_sheet
from covidjax.errors import InputError

BDDLN_URL_PATH = "OliverChan96/B-DDLN/raw/e10b41bafd36b3f41acbf6a5b55393f5355b6c3b/DLN_linear/Model"
OZTURK_URL_PATH = "muhammedtalo/COVID-19/archive/ee3e2cffc0824711bed675275506b26f19be7198.zip"
COHEN_URL_PATH = "ieee8023/covid-chestxray-dataset/raw/6a4242344473ccb5ed0d2148d8c7bfb1691e4ed8"


class CatalogEntry(NamedTuple):
    """A public dataset.

    Attributes:
        content: A one-line description.
        source: Where to obtain it.
        terms: Its license or terms of use.
        citation: The publication to cite.
        read_files: Loads it from a directory that contains its files at any depth.
        downloads: File name -> URL path on GitHub. If empty, users must supply the files.
        checksums: File name -> SHA-256. GitHub does not keep an archive's bytes stable, so an
            archive's checksum is the Git tree id of its content.
    """

    content: str
    source: str
    terms: str
    citation: str
    read_files: Callable[[Path], Dataset]
    downloads: Mapping[str, str] = {}
    checksums: Mapping[str, str] = {}


def _find_path(root: Path, name: str) -> Path:
    matches = sorted(root.rglob(name))
    if (path := next((path for path in matches if "__MACOSX" not in path.parts), None)) is None:
        raise InputError(f"There is no {name} in {root}. Unpack any archives in it first.")
    return path


def _index_classes(root: Path, labels: dict[str, str]) -> pd.DataFrame:
    """Return the name, path and label of each image. ``labels`` maps directory names to labels."""
    tables = []
    for name, label in labels.items():
        directory = _find_path(root, name)
        directory = directory / name if (directory / name).is_dir() else directory
        images = find_images(directory)
        paths = [str(directory / image) for image in images]
        names = [image.name for image in images]
        tables.append(pd.DataFrame({"path": paths, "name": names, "label": label}))
    return pd.concat(tables, ignore_index=True)


def _read_patient_ids(sheet: Path, file_column: str, patient_column: str) -> dict[str, str]:
    rows = read_sheet(sheet, columns={"path": file_column, "patient": patient_column})
    return dict(zip(rows["path"].map(_strip_image_suffix), rows["patient"], strict=True))


def _strip_image_suffix(name: str) -> str:
    """Remove an image suffix, which some sheets omit. File names contain other dots too."""
    return re.sub(r"(?i)\.(png|jpe?g)$", "", name.strip())


def _read_bddln_features(root: Path) -> Dataset:
    return feature_table.read_mat_pair(_find_path(root, feature_table.MAT_FILES["train"]).parent)


def _read_chestxray8(root: Path) -> Dataset:
    rows = _index_classes(root, {name: name for name in ("Covid-19", "No_findings", "Pneumonia")})
    is_cohen = rows["label"] == "Covid-19"
    cohen_ids = (
        rows["name"]
        .map(_strip_image_suffix)
        .map(_read_patient_ids(_find_path(root, "metadata.csv"), "filename", "patientid"))
    )
    nih_ids = "nih-" + rows["name"].str.extract(r"^(\d{8})_", expand=False)
    patients = ("cohen-" + cohen_ids.astype("string")).where(is_cohen, nih_ids).fillna("")
    sources = is_cohen.map({True: "cohen", False: "nih"})
    return ScanDataset(rows.assign(patient=patients, source=sources, modality="xray"))


def _read_covid_ct(root: Path) -> Dataset:
    rows = _index_classes(root, {"CT_COVID": "COVID", "CT_NonCOVID": "NonCOVID"})
    sheets = {
        "COVID": ("COVID-CT-MetaInfo.xlsx", "File name", "Patient ID"),
        "NonCOVID": ("NonCOVID-CT-MetaInfo.csv", "image name", "patient id"),
    }
    for label, (sheet, *columns) in sheets.items():
        split_files = {s: _find_path(root, f"{s}CT_{label}.txt") for s in ("train", "val", "test")}
        splits = {
            _strip_image_suffix(line): split
            for split, file in split_files.items()
            for line in file.read_text(encoding="utf-8").splitlines()
        }
        stems = rows["name"].map(_strip_image_suffix)[rows["label"] == label]
        rows.loc[stems.index, "split"] = stems.map(splits)
        rows.loc[stems.index, "patient"] = stems.map(
            _read_patient_ids(_find_path(root, sheet), *columns)
        )
    return ScanDataset(rows.dropna(subset="split").fillna("").assign(modality="ct"))


def _read_sars_cov_2_ct(root: Path) -> Dataset:
    return ScanDataset(
        _index_classes(root, {"COVID": "COVID", "non-COVID": "non-COVID"}).assign(modality="ct")
    )


NO_LICENSE = "No licence is stated; for research only"
CATALOG = {
    "bddln-features": CatalogEntry(
        "2,284 rows of 512 features, with the authors' split",
        "github.com/OliverChan96/B-DDLN, under DLN_linear/Model",
        NO_LICENSE,
        "Zhang, Chen, Sun and Luo (2021), Scientific Reports 11, 16280",
        _read_bddln_features,
        {name: f"{BDDLN_URL_PATH}/{name}" for name in feature_table.MAT_FILES.values()},
        {
            "training_set.mat": "00256a13740475ab43603f71923845808b5d1e2552f5c95be3238375e41f2acc",
            "testing_set.mat": "39be85f6cbc80ee590daa9a9d2ad2563d89a37805cf9f2acb589cd44793f5d99",
        },
    ),
    "chestxray8": CatalogEntry(
        "1,125 X-rays of three classes, with patient ids (410 MB)",
        "github.com/muhammedtalo/COVID-19, and metadata.csv of "
        "github.com/ieee8023/covid-chestxray-dataset",
        "Each COVID-19 image has its own licence, and NIH asks for credit; for research only",
        "Ozturk et al. (2020), Computers in Biology and Medicine 121, 103792; "
        "images from Cohen et al. (2020) and Wang et al. (2017)",
        _read_chestxray8,
        {"images.zip": OZTURK_URL_PATH, "metadata.csv": f"{COHEN_URL_PATH}/metadata.csv"},
        {
            "images.zip": "6ea089b8007d7990796333841f6c3e980571fab6",
            "metadata.csv": "44c17f903525980c3720c3b978d8c01663e5437c43a4df229a4040e87efc27ef",
        },
    ),
    "covid-ct": CatalogEntry(
        "746 CT slices, with patient ids and official splits",
        "github.com/UCSD-AI4H/COVID-CT, with the two archives in Images-processed unpacked",
        NO_LICENSE,
        "Yang et al. (2020), arXiv:2003.13865",
        _read_covid_ct,
    ),
    "sars-cov-2-ct": CatalogEntry(
        "2,482 CT slices, without patient ids",
        "kaggle.com/datasets/plameneduardo/sarscov2-ctscan-dataset",
        "Those on its Kaggle page; for research only",
        "Soares et al. (2020), medRxiv 2020.04.24.20078584",
        _read_sars_cov_2_ct,
    ),
}
