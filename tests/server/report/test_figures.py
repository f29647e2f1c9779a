import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.collections import LineCollection, PathCollection, PolyCollection
from scipy import stats

from fedrt.server.analysis.ranking import StrategyRanking
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.tables import build_comparison_rows, build_score_rows
from fedrt.server.analysis.verdicts import VerdictAnalyzer
from fedrt.server.report.figures import (
    MAX_CURVE_POINTS,
    MAX_CURVES,
    plot_boxes,
    plot_training_curves,
)
from fedrt.server.report.html_report import StudyReportPage
from fedrt.server.report.svg import use_report_style
from fedrt.server.state.results import ArmRecord
from tests.server.studies import MAE, make_synthetic_study


def make_page(results):
    rows = build_score_rows(results), build_comparison_rows(results)
    return StudyReportPage(results, *rows, VerdictAnalyzer(results, *rows))


@pytest.fixture(scope="module")
def figures_and_scores():
    results, scores = make_synthetic_study(
        {"north": 20, "small": 5}, experiments={"cross_site": True}
    )
    with use_report_style():
        return {figure.name: figure for figure in make_page(results).iter_figures()}, scores


def get_collection(panel, collection_class):
    return next(item for item in panel.axes.collections if type(item) is collection_class)


def get_box_limits(panel):
    paths = get_collection(panel, PolyCollection).get_paths()
    return [path.get_extents().intervalx for path in paths]


def list_row_texts(panel, label, occurrence=0):
    texts = [(text.get_position()[1], text.get_text()) for text in panel.axes.texts]
    row_y = [y for y, text in texts if text == label][occurrence]
    return [text for y, text in texts if y == row_y]


def test_boxes_span_quartiles_and_omit_small_site(figures_and_scores):
    figures, scores = figures_and_scores
    [panel] = figures["boxes-dice-by-site"].panels
    expected = np.quantile(scores["north"]["multi-site", "all", "dice"], [0.25, 0.75])
    assert get_box_limits(panel)[0] == pytest.approx(expected, abs=0.001)
    line_styles = get_collection(panel, PolyCollection).get_linestyle()
    # Four exact boxes for north, none for small, four estimated ones for all sites.
    assert [dashes is not None for _, dashes in line_styles] == [False] * 4 + [True] * 4


def test_boxes_are_not_compressed_by_site_with_larger_errors():
    settings = {"task": "cbct-to-ct", "sources": ["a"], "strategies": ["source", "fine-tune"]}
    results, scores = make_synthetic_study({"a": 20, "b": 20}, **settings)
    result_index = ResultIndex.from_results(results)
    rows = [row._replace(q3=5000) if row.site == "b" else row for row in build_score_rows(results)]
    ranking = StrategyRanking(MAE, result_index.strategies, rows, [])
    panel = plot_boxes(ranking, result_index, "site").panels[0]
    expected = np.quantile(scores["a"]["source", "all", "mae"], [0.25, 0.75])
    assert get_box_limits(panel)[0] == pytest.approx(expected, abs=0.2)
    low, high = panel.axes.get_xlim()
    assert low < expected[0] < expected[1] < high < low + 14 * np.ptp(expected)


def test_wilcoxon_p_values_are_in_row_of_their_box(figures_and_scores):
    figures, scores = figures_and_scores
    fine_tuned = scores["small"]["fine-tune", "all", "dice"]
    expected = [
        f"{stats.wilcoxon(scores['small'][name, 'all', 'dice'], fine_tuned).pvalue:.3f}"
        for name in ("multi-site", "third-party", "single-site")
    ]
    assert list_row_texts(figures["boxes-dice-by-site"].panels[0], "fine-tune", 1)[1:] == expected


def test_forest_shows_margin_and_gains_within_axis(figures_and_scores):
    figures, scores = figures_and_scores
    panel, site_scores = figures["forest"].panels[0], scores["north"]
    [band] = panel.axes.patches
    assert band.get_bbox().intervalx == pytest.approx([-0.02, 0.02])
    third_party, default = (
        site_scores[name, "Bladder", "dice"] for name in ("third-party", "multi-site")
    )
    gains = get_collection(panel, PathCollection).get_offsets()[:, 0]
    assert gains[0] == pytest.approx(np.mean(third_party - default))
    low, high = panel.axes.get_xlim()
    assert low < min(*gains, -0.02) and high > max(*gains, 0.02)


def test_matrix_shows_local_model_at_every_site(figures_and_scores):
    figures, scores = figures_and_scores
    local = scores["north"]["single-site", "all", "dice"]
    cross_site = scores["small"]["single-site@from-north", "all", "dice"]
    expected = ["from north", f"{local.mean():.3f}", f"{cross_site.mean():.3f}"]
    assert list_row_texts(figures["matrix"].panels[0], "from north") == expected


def test_training_curves_are_subsampled():
    result_index = ResultIndex.from_results(make_synthetic_study({"a": 9, "b": 9})[0])
    losses = {round_number: 1 / round_number for round_number in range(1, 5001)}
    arm = ArmRecord(id="a", strategy="multi-site", fold=1, losses=losses)
    [panel] = plot_training_curves([arm] * 200, result_index, "losses").panels
    curves = get_collection(panel, LineCollection).get_segments()
    assert (len(curves), len(curves[0])) == (MAX_CURVES, MAX_CURVE_POINTS + 1)
    assert tuple(curves[0][-1]) == (5000, 1 / 5000)
    assert not plot_training_curves([arm], result_index, "validation").panels


def test_rendering_ignores_and_restores_user_settings():
    page = make_page(make_synthetic_study({"a": 9}, strategies=["single-site"])[0])
    expected = page.render_figures()
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "font.size": 30}):
        assert page.render_figures() == expected
        assert matplotlib.rcParams["font.size"] == 30
    assert "single-site" in ElementTree.fromstring(expected["matrix"].inline_panels[0]).itertext()


def test_report_package_does_not_import_matplotlib():
    code = "import sys, fedrt.server.report; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fedrt.server.report" in module_names
    assert "matplotlib" not in module_names
