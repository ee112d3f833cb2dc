import json

import jax
import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.heads import dln
from experiments.bddln import protocol as bddln
from experiments.bddln import tables
from experiments.benchmark import speed_page
from experiments.benchmark.bddln import fit_numpy_bddln
from experiments.benchmark.timing import Job, ReportedSeconds, run_benchmark
from experiments.blcov import protocol as blcov
from experiments.blcov import reporting
from experiments.fusion import protocol as fusion
from experiments.mdabn import protocol as mdabn
from experiments.transfer import protocol as transfer
from experiments.transfer import sources

pytestmark = pytest.mark.slow


def read_tables(output_directory):
    return json.loads((output_directory / "results.json").read_text())["tables"]


def test_bddln_writes_tables_and_figures_for_images(run_module, tmp_path):
    data = covidjax.write_phantoms(tmp_path / "data", patients=40, size=64)
    options = "--features", "bddln-mini", "--epochs", 1, "--seeds", 2
    run_module("experiments.bddln", "--data", data, *options, "--out", tmp_path / "out")
    results = read_tables(tmp_path / "out")
    networks = [row["network"] for row in results["table4"] if row["accuracy"] is not None]
    assert networks == ["B-DDLN, case 1", "B-DDLN, case 2", "ResNet"]
    assert len(results["table5"]) == 26
    assert len(list((tmp_path / "out").glob("figure*.png"))) == 5


@pytest.mark.usefixtures("optimized_compilation")
def test_bddln_matches_published_anova_and_reaches_95_percent(real_data_root):
    data = covidjax.load_dataset(real_data_root / "data/bddln-features")
    problem = bddln.prepare_problem(data, features=None, epochs=None, positive=None)
    assert tables.build_anova_table(problem)["F"].round(2).tolist() == [2155.96, 160.75, 773.36]
    sweeps = {
        case: bddln.run_seed_sweep(problem, config, seed_count=100)
        for case, config in dln.PAPER_CONFIGS.items()
    }
    accuracies = tables.compute_sweep_accuracies(problem, sweeps)
    assert tables.build_seed_table(accuracies)["mean"].min() >= 95


def test_blcov_table_lists_tasks_with_published_accuracy(write_table):
    classes = ("Covid-19", "No_findings", "Pneumonia")
    tasks = blcov.list_tasks(covidjax.load_dataset(write_table(classes)))
    task_results = [(task, {"SVM": blcov.evaluate_classifier(task, head=None)}) for task in tasks]
    table = reporting.build_accuracy_table(task_results, "chestxray8").set_index("task")
    assert table.index.tolist() == ["3 classes, folds", "2 classes, folds"]
    assert table["published"].iloc[0] == 88.44
    assert table[["by image", "by patient"]].min(axis=None) > 70


def test_blcov_times_both_heads_at_each_node_count(write_table, monkeypatch):
    def count_enhancement_nodes(fit):  # replaces the clock
        return len(fit().enhancement_weights)

    monkeypatch.setattr(blcov, "measure_median_ms", count_enhancement_nodes)
    table = blcov.measure_fit_times(covidjax.load_dataset(write_table()), node_counts=[10, 20])
    [axes] = reporting.plot_fit_times(table).axes
    curves = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert curves == {"BLS": [[10, 10], [20, 20]], "CCBLS": [[10, 10], [20, 20]]}


def test_dcnet_compares_heads_with_baselines(run_module, phantoms, tmp_path):
    options = "--features", "bddln-mini", "--epochs", 1, "--seeds", 2
    run_module("experiments.dcnet", "--data", phantoms, *options, "--out", tmp_path / "out")
    rows = {row["classifier"]: row for row in read_tables(tmp_path / "out")["classifiers"]}
    assert {"DC-Net-S", "DC-Net-E", "DC-Net-R", "Random forest", "SVM"} < set(rows)
    assert all(0 < row["accuracy"] < 100 for row in rows.values())
    assert (tmp_path / "out/training.png").exists()


def test_mdabn_scores_modalities_with_per_fold_thresholds():
    rows = pd.DataFrame({"label": ["COVID", "other", "other"] * 2, "fold": [1, 1, 1, 2, 2, 2]})
    rows["p_COVID"] = [0.9, 0.6, 0.1, 0.3, 0.4, 0.2]
    rows["modality"] = ["xray"] * 3 + ["ct"] * 3
    rows["p_other"] = 1 - rows["p_COVID"]
    rows["prediction"] = np.where(rows["p_COVID"] > 0.5, "COVID", "other")
    results = {"MDA-BN": mdabn.NetworkResult(parameter_count=1, predictions=rows)}
    table = mdabn.build_network_table(results, ["COVID", "other"], "COVID", fold_count=2)
    table = table.set_index("modality").loc[["all", "xray", "ct"]]
    assert table["auc"].tolist() == [75, 100, 50]
    assert table["false positives at full sensitivity"].tolist() == [25, 0, 50]


def test_transfer_design_excludes_held_out_rows_and_other_classes(phantoms, tmp_path):
    rows = pd.read_csv(phantoms)
    rows["path"] = [phantoms.parent / path for path in rows["path"]]
    rows.loc[rows["patient"] == "phantom0000", "label"] = "pneumonia"
    rows.to_csv(tmp_path / "a.csv", index=False)
    [data] = sources.load_sources([tmp_path / "a.csv"], is_design=True).values()
    expected = rows.query("split != 'test' and label != 'pneumonia'")
    assert data.files == expected["path"].tolist()
    assert data.classes == ["COVID", "non-COVID"]


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("optimized_compilation", "real_data_root")
def test_default_ignores_a_reversed_marker_that_misleads_the_whole_image_variant(tmp_path):
    datasets = sources.load_sources(sources.write_marked_phantoms(tmp_path, seed=0), False)
    variants = {name: transfer.VARIANTS[name] for name in ("fusion", "fusion, whole image")}
    table = pd.DataFrame(transfer.evaluate_transfer(variants, datasets, seed=0))
    is_between_sources = table["trained on"] != table["tested on"]
    accuracy = table.groupby(["method", is_between_sources])["accuracy"].mean()
    assert accuracy["fusion", True] > max(accuracy["fusion", False] - 7, 70)
    assert accuracy["fusion, whole image", True] < 30 < 90 < accuracy["fusion, whole image", False]


def test_fusion_robustness_counts_changed_and_flagged_rows(image_model, phantoms, tmp_path):
    data = covidjax.load_dataset(phantoms).subset(np.arange(12))
    table = fusion.evaluate_robustness(image_model, data, data, tmp_path)
    rows = {row["inputs"]: row for row in table}
    assert rows["as they are"]["changed"] == 0
    assert rows["as they are"]["flagged"] < 20 < rows["inverted"]["flagged"] == 100


def test_benchmark_numpy_baseline_matches_dln_round_count(real_data_root):
    data = covidjax.load_dataset(real_data_root / "data/bddln-features")
    data = data.subset(data.in_split("train"))
    labels = data.label_indices(data.classes)
    keys = jax.random.split(jax.random.key(0), 30)
    _, history = dln.fit_with_history(
        keys, data.features, np.eye(2)[labels], np.ones(2104), dln.PAPER_CONFIGS[1]
    )
    numpy_round_counts = [fit_numpy_bddln(data.features, labels, seed) for seed in range(30)]
    assert np.sum(numpy_round_counts) == pytest.approx(history.last_round.sum(), rel=0.15)


def test_benchmark_writes_speedup_ratios(run_module, write_table, tmp_path):
    options = "--data", write_table(), "--repeats", 1, "--json", tmp_path / "out.json"
    run_module("experiments.benchmark", "bddln-fit", *options)
    result = json.loads((tmp_path / "out.json").read_text())["benchmarks"]["bddln-fit"]
    times_ms = result["milliseconds"]
    ratio = result["speed_up"]["estimator"]["NumPy"]["value"]
    assert ratio == pytest.approx(times_ms["NumPy"] / times_ms["estimator"])


def test_benchmark_page_update_replaces_only_measured_rows(tmp_path):
    header = f"| {' | '.join(speed_page.COLUMNS)} |\n{'|---' * len(speed_page.COLUMNS)}|\n"
    rows = [f"| `{name}` | Old | 1 ms | peer: 2 ms | 2.00× |  | 1 MB |\n" for name in "ab"]
    file = tmp_path / "speed.md"
    file.write_text("".join([header, *rows, "\nEnd\n"]), "utf-8")
    implementations = {"covidjax": lambda: ReportedSeconds(0.5)}
    baselines = {"slow": lambda: ReportedSeconds(4), "fast": lambda: ReportedSeconds(3)}
    job = Job("New", implementations, baselines, 10, "fit")
    speed_page.update_page(file, {"a": run_benchmark(job, 1)}, ["a", "b"])
    text = file.read_text("utf-8")
    assert text.startswith(header + "| `a` | New, per fit | 50 ms | fast: 300 ms | 6.00× |")
    assert text.endswith(rows[1] + "\nEnd\n")
