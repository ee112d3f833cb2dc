"""Shared fixtures, and the process-wide configuration of JAX, BLAS and Hypothesis."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import threadpoolctl

import covidjax

REAL_DATA_ROOT = os.environ.get("COVIDJAX_TEST_DATA")
REPOSITORY_ROOT = Path(__file__).parents[1]
collect_ignore = ["runtime/on_devices.py"]  # a script, which doctest collection would execute

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report skipped tests as failures if COVIDJAX_TEST_DATA is set."""
    report = yield
    if REAL_DATA_ROOT and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Tests must not skip if COVIDJAX_TEST_DATA is set: {report.longrepr}"
    return report


def pytest_configure(config):
    """Reduce compilation time, which dominates the suite, and share the compilation cache."""
    if not hasattr(config, "workerinput"):  # xdist workers inherit the environment
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # optimized_compilation overrides this
        if version("jaxlib").startswith("0.10."):  # XLA aborts on an unknown flag
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(REPOSITORY_ROOT / ".jax_cache"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
        # With two workers on two cores, more BLAS threads only cause contention; see blas_threads.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        # On a GPU, the first process would preallocate most of the memory.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use real data as slow."""
    for item in items:
        if "real_data_root" in getattr(item, "fixturenames", ()):
            item.add_marker("slow")


@pytest.fixture(params=["auto", "plain"])
def implementation(request):
    """Run a test with this platform's implementation ("auto") and an accelerator's ("plain")."""
    with covidjax.use_implementation(request.param):
        yield


@pytest.fixture
def blas_threads():
    """Enable multithreaded BLAS, as in normal use. BLAS and XLA handle denormals differently."""
    import scipy.linalg  # noqa: F401  # loads the LAPACK that JAX calls

    with threadpoolctl.threadpool_limits(2, "blas"):
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COVIDJAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COVIDJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def optimized_compilation(monkeypatch):
    """Compile with LLVM's optimizations, for tests whose run time exceeds their compile time."""
    import jax

    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def real_data_root():
    if not REAL_DATA_ROOT:
        pytest.skip("requires real data and the model hub: set COVIDJAX_TEST_DATA")
    return Path(REAL_DATA_ROOT)


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The manifest path of a synthetic dataset with 40 patients and a predefined split."""
    return covidjax.write_phantoms(tmp_path_factory.mktemp("phantoms"), patients=40, size=64)


@pytest.fixture(scope="session")
def image_model(phantoms):
    """A small network and its head, trained on ``phantoms`` for one epoch."""
    return covidjax.train(phantoms, features="bddln-mini", epochs=1, region="image")


@pytest.fixture(scope="session")
def radiomics_model(phantoms):
    """A model of the lung region with a threshold, which is quick to train and to compile."""
    from covidjax.backbones import BACKBONES

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "radiomics", BACKBONES["radiomics"].with_shape(48))
        return covidjax.train(phantoms, features="radiomics", head="ridge", sensitivity=0.8)


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, which resolves no host name and logs its console and requests."""
    from selenium import webdriver

    driver_path = shutil.which("chromedriver")
    if not driver_path:
        pytest.skip("requires Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.name == "posix" and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chrome:
        yield chrome


@pytest.fixture
def small_radiomics(monkeypatch):
    """Make radiomics read 48 × 48 pixels, so that it is quick."""
    from covidjax.backbones import BACKBONES

    monkeypatch.setitem(BACKBONES, "radiomics", BACKBONES["radiomics"].with_shape(48))


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes an .npz feature table and returns its path.

    The table has 40 patients with 3 rows each, and 6 features; the first separates the classes.
    Keyword arguments add or replace arrays, and a value of None removes one.
    """

    def write_feature_table(classes=("COVID", "normal"), name="table.npz", **overrides):
        rng = np.random.default_rng(0)
        patient_ids = np.arange(120) // 3
        labels = patient_ids % len(classes)
        features = rng.normal(size=(120, 6)) + 5 * np.outer(labels, np.eye(6)[0])
        arrays = {"features": features, "label": np.array(classes)[labels], "patient": patient_ids}
        arrays = {key: value for key, value in (arrays | overrides).items() if value is not None}
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return write_feature_table


@pytest.fixture(scope="session")
def run_module():
    """Return a function that runs ``python -m`` with its arguments in a subprocess.

    With ``check``, it asserts exit status 0. Other keyword arguments are environment variables.
    """

    def run_subprocess(*arguments, check=True, **environment):
        result = subprocess.run(
            [sys.executable, "-m", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            cwd=REPOSITORY_ROOT,
            env=os.environ | environment,
        )
        if check:
            assert result.returncode == 0, result.stderr
        return result

    return run_subprocess
