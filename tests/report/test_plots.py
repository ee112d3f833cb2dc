"""The figures: their data against independent computations, their text, and their files."""

import warnings

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from report_fixtures import (
    POSITIVE_CLASS,
    UNSAFE_MODEL_NAMES,
    evaluate_unsafe_models,
    make_feature_table,
)

import covidjax
from covidjax.report import figure_layout, plots
from covidjax.report.curves import (
    DECISION_THRESHOLDS,
    ClassPredictions,
    compute_net_benefit,
    plot_calibration,
    plot_decision_curve,
)


@pytest.fixture
def evaluation(tmp_path_factory):
    return evaluate_unsafe_models(tmp_path_factory.getbasetemp())


def get_curves(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def test_net_benefit_matches_literal_counts_with_ties():
    rng = np.random.default_rng(0)
    probabilities = rng.integers(21, size=200) / 20
    is_member = rng.random(200) < probabilities
    expected = []
    for threshold in DECISION_THRESHOLDS:
        is_treated = probabilities >= threshold
        odds = threshold / (1 - threshold)
        expected.append((is_treated & is_member).mean() - (is_treated & ~is_member).mean() * odds)
    actual = compute_net_benefit(is_member, probabilities, DECISION_THRESHOLDS)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_decision_curve_shows_each_method_and_both_default_strategies(evaluation):
    curves = get_curves(plots.draw_curves(evaluation, "decision_curve").axes[0])
    for name, rows in evaluation.predictions.groupby("method"):
        is_positive = rows["label"] == POSITIVE_CLASS
        is_treated = rows[f"p_{POSITIVE_CLASS}"] >= 0.2
        expected = (is_treated & is_positive).mean() - (is_treated & ~is_positive).mean() / 4
        assert dict(curves[name])[0.2] == pytest.approx(expected)
    prevalence = 42 / 120
    assert dict(curves["Treat all"])[0.2] == pytest.approx(prevalence - (1 - prevalence) / 4)
    assert not curves["Treat none"][:, 1].any()


def test_roc_overlays_all_methods_with_their_reported_auc(evaluation):
    axes = plots.draw_curves(evaluation, "roc").axes[0]
    assert axes.get_title() == POSITIVE_CLASS
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    for name, label in zip(UNSAFE_MODEL_NAMES, labels, strict=True):
        x, y = get_curves(axes)[label].T
        area = np.trapezoid(y, x)
        expected = evaluation.metrics["methods"][name]["per_class"][POSITIVE_CLASS]["auc"]["value"]
        assert area == pytest.approx(expected)
        assert label.startswith(name)
        assert f"AUC {100 * area:.1f} (" in label


def test_confusion_matrix_has_true_classes_in_rows_and_names_the_rule(evaluation):
    all_axes = plots.draw_confusion_matrices(evaluation.metrics).axes
    expected = evaluation.metrics["methods"][UNSAFE_MODEL_NAMES[0]]["confusion_matrix"]
    for text in all_axes[0].texts:
        column, row = map(int, text.get_position())
        assert int(text.get_text()) == expected[row][column]
    assert len(all_axes[0].texts) == 9
    assert "threshold" in all_axes[0].get_title()
    assert "most probable class" in all_axes[1].get_title()


@pytest.mark.parametrize("name", [*plots.CURVE_PLOTS, "confusion"])
def test_text_has_glyphs_is_not_math_and_lies_inside_the_figure(evaluation, name):
    with figure_layout.use_figure_style(), warnings.catch_warnings(action="error"):
        if name == "confusion":
            figure = plots.draw_confusion_matrices(evaluation.metrics)
        else:
            figure = plots.draw_curves(evaluation, name)
        bounds = figure.get_tightbbox()
    assert min(bounds.x0, bounds.y0) >= 0
    assert bounds.x1 <= figure.get_figwidth()
    assert bounds.y1 <= figure.get_figheight()
    assert not any(text.get_parse_math() for text in figure.findobj(matplotlib.text.Text))


def test_rare_class_is_drawn_on_shorter_probability_axes():
    is_member = np.arange(1000) < 4
    methods = [ClassPredictions(np.linspace(0.01, 0, 1000), {}, {})]
    decision_axes, calibration_axes = Figure().subplots(2)
    plot_decision_curve(decision_axes, is_member, methods)
    thresholds, treat_all = decision_axes.lines[1].get_data()
    assert np.interp(0.004, thresholds, treat_all) == pytest.approx(0, abs=1e-9)
    plot_calibration(calibration_axes, is_member, methods)
    assert calibration_axes.get_xlim()[1] < 0.06


def test_character_without_a_glyph_becomes_its_code_point():
    assert figure_layout.wrap_name("Ковид \U00013000", 30) == "Ковид [U+13000]"


def test_files_are_300_dpi_png_and_truetype_pdf_despite_user_settings(tmp_path):
    evaluation = covidjax.evaluate(make_feature_table(), head="ridge")
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3, "savefig.bbox": "tight"}):
        plots.write_figures(evaluation, tmp_path, "")
        assert matplotlib.rcParams["pdf.fonttype"] == 3
    for name in ("roc", "precision_recall", "calibration", "decision_curve", "confusion"):
        with Image.open(tmp_path / f"{name}.png") as image:
            assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
        content = (tmp_path / f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in content
        assert b"/Type3" not in content
    with Image.open(tmp_path / "roc.png") as image:
        assert image.width == 1020  # one column of 3.4 inches
