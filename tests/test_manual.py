"""Runs the manual's examples and the notebooks on phantoms, and checks the manual's links."""

import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from scan_files import write_dicom

import covidjax
from covidjax.cli import commands, runner
from covidjax.inference.methods import METHODS

REPOSITORY_ROOT = Path(__file__).parents[1]
NOTEBOOK_PATHS = sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb"))
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PAGE_TEXTS = {page: page.read_text("utf-8") for page in PAGE_PATHS}
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_WITH_EXAMPLES = [page for page, text in PAGE_TEXTS.items() if CODE_BLOCK_PATTERN.search(text)]
OUTPUT_OPTION_PATTERN = re.compile(r"--(?:out|report|heatmaps) (\S+)")
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^)#:]+)#?([^)]*)\)")  # captures the path and the anchor


@pytest.fixture
def example_directory(tmp_path, monkeypatch, small_radiomics):
    """A working directory with the input files that the manual's examples refer to."""
    monkeypatch.chdir(tmp_path)
    # Make the default method fast and independent of pretrained weights.
    monkeypatch.setitem(METHODS, "fusion", METHODS["fusion"]._replace(features="radiomics"))
    monkeypatch.setattr(runner, "configure_compilation_cache", lambda: None)

    manifest_path = covidjax.write_phantoms("scans", patients=20, size=48)
    rows = pd.read_csv(manifest_path).drop(columns="split")
    rows.assign(age=30 + rows.index).to_csv(manifest_path, index=False)
    external_manifest_path = covidjax.write_phantoms("other-hospital", patients=2, size=48, seed=1)
    external_manifest_path.unlink()
    shutil.copytree("other-hospital/COVID", "new-scans")
    shutil.copy(next(Path("new-scans").iterdir()), "a.png")
    write_dicom(tmp_path / "b.dcm", (1000 * covidjax.read_image("a.png")).astype("u2"))


def run_shell_example(code):
    """Run each command of ``code`` in this process, and assert that its outputs exist."""
    for line in code.splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        exit_status = commands.app(arguments, standalone_mode=False)
        assert not exit_status
        for output_path in OUTPUT_OPTION_PATTERN.findall(line):
            assert Path(output_path).exists()


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_manual_examples_run_and_write_outputs(page):
    if "model/" in PAGE_TEXTS[page]:
        covidjax.train("scans").save("model")
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(PAGE_TEXTS[page]):
        if language == "python":
            exec(code, namespace)
        else:
            run_shell_example(code)


def test_manual_links_and_anchors_resolve():
    for page, text in PAGE_TEXTS.items():
        for target, anchor in RELATIVE_LINK_PATTERN.findall(text):
            target_path = page.parent / target
            assert target_path.exists(), target
            if anchor:
                assert f"#-{anchor}\n" in PAGE_TEXTS[target_path].lower().replace(" ", "-")


@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
@pytest.mark.slow
@pytest.mark.usefixtures("optimized_compilation")
def test_notebook_runs_and_last_cell_has_output(notebook_path, tmp_path):
    notebook = nbformat.read(notebook_path, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs
