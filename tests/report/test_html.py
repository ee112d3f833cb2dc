"""The evaluation, audit and prediction reports: browser rendering and escaping of user input."""

import json
import os
import shutil

import pandas as pd
import pytest
from selenium.webdriver.common.by import By

import covidjax

SCRIPT_LABEL = "<script>alert($\\x$)</script>"
FORMULA_LABEL = "=1+1"
UNSAFE_FILE_NAME = "=<img src=x onerror=alert(1)>.png" if os.name == "posix" else "=1&amp;.png"
PAGE_PATHS = ["report/report.html", "audit/report.html", "cases.html"]
MOBILE_VIEWPORT = {"width": 375, "height": 800, "deviceScaleFactor": 1, "mobile": True}


def write_unsafe_dataset(manifest_path, directory):
    """Copy a dataset to ``directory``, with labels and a file name that require escaping."""
    shutil.copytree(manifest_path.parent, directory)
    rows = pd.read_csv(manifest_path)
    # With a duplicate among the test rows, the report names the file for any model prediction.
    # The original is a test row, as a duplicate of a training row would be left out.
    original = rows[rows["split"] == "test"][:1]
    duplicate_rows = []
    for file_name in (UNSAFE_FILE_NAME, "duplicate.png"):
        shutil.copy(directory / original["path"].item(), directory / file_name)
        duplicate_rows.append(original.assign(path=file_name, patient="new"))
    rows = pd.concat([rows, *duplicate_rows])
    rows["label"] = rows["label"].map({"COVID": SCRIPT_LABEL, "normal": FORMULA_LABEL})
    rows.assign(ward=rows["label"]).to_csv(directory / "manifest.csv", index=False)


@pytest.fixture(scope="module")
def output_directory(phantoms, tmp_path_factory, run_module):
    """A directory with the pages in ``PAGE_PATHS`` and their CSV and JSON files."""
    directory = tmp_path_factory.mktemp("pages")
    data_directory = directory / "data"
    write_unsafe_dataset(phantoms, data_directory)
    model = covidjax.train(
        data_directory, features="bddln-mini", epochs=1, positive=SCRIPT_LABEL, sensitivity=0.8
    )
    model.save(directory / "model")
    evaluation = covidjax.evaluate(data_directory, model=model, by="ward")
    covidjax.write_report(evaluation, directory / "report")
    run_module("covidjax", "audit", data_directory, "--out", directory / "audit")
    inputs = [data_directory / UNSAFE_FILE_NAME, data_directory / "missing.png"]
    options = ["--report", directory / "cases.html", "--out", directory / "cases.csv"]
    run_module("covidjax", "predict", directory / "model", *inputs, *options, check=False)
    return directory


def read_requested_urls(browser):
    """Return the URLs requested since the performance log was last read."""
    urls = set()
    for entry in browser.get_log("performance"):
        event = json.loads(entry["message"])["message"]
        if event["method"].endswith("WillBeSent"):
            urls.add(event["params"]["request"]["url"])
    return urls


@pytest.mark.parametrize("page_path", PAGE_PATHS)
@pytest.mark.slow
def test_report_has_no_requests_scripts_or_overflow(browser, output_directory, page_path):
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", MOBILE_VIEWPORT)
    browser.get_log("performance")  # discards earlier entries
    page_url = (output_directory / page_path).as_uri()
    browser.get(page_url)
    requested_urls = read_requested_urls(browser)
    assert {url for url in requested_urls if not url.startswith("data:")} == {page_url}
    assert browser.get_log("browser") == []

    page_width = browser.execute_script("return document.documentElement.scrollWidth")
    assert page_width <= MOBILE_VIEWPORT["width"]
    image_widths = browser.execute_script("return [...document.images].map(i => i.naturalWidth)")
    assert min(image_widths) > 0

    assert not browser.find_elements(By.TAG_NAME, "script")
    body_text = browser.find_element(By.TAG_NAME, "body").text
    for expected in ("Research use only", SCRIPT_LABEL, FORMULA_LABEL, UNSAFE_FILE_NAME):
        assert expected in body_text


def test_formulas_are_escaped_in_csv_but_not_in_json(output_directory):
    evaluation_rows = pd.read_csv(output_directory / "report/predictions.csv")
    assert set(evaluation_rows["label"]) == {SCRIPT_LABEL, "'" + FORMULA_LABEL}
    assert "'" + UNSAFE_FILE_NAME in set(evaluation_rows["path"])
    prediction_rows = pd.read_csv(output_directory / "cases.csv")
    assert prediction_rows["prediction"][0] in (SCRIPT_LABEL, "'" + FORMULA_LABEL)
    audit = json.loads((output_directory / "audit/audit.json").read_bytes())
    assert audit["duplicates"][0][1] == UNSAFE_FILE_NAME
