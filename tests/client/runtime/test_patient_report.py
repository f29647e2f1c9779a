import re
from types import SimpleNamespace

import pytest

from fedrt.client.runtime.patient_report import write_patient_report
from fedrt.client.training.scores import ScoreSeries
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from tests.server.studies import DICE, HD95, VOLUME


@pytest.mark.parametrize(
    ("metric", "federated_scores", "local_scores", "expected_order"),
    [
        (DICE, (0.8, 0.5, 0.7), (0.9, 0.6, 0.7), ["b", "c", "a"]),
        (HD95, (8, 5, 7), (6, 5, 7), ["a", "c", "b"]),
        (VOLUME, (1, -30, 9), (1, 2, 3), ["b", "c", "a"]),  # best at zero
    ],
)
def test_patients_are_sorted_worst_first_and_the_best_model_is_shown(
    tmp_path, metric, federated_scores, local_scores, expected_order
):
    series = [
        ScoreSeries(
            StrategyVariant(base=name),
            [
                {
                    patient: {"Heart": {metric.name: score}}
                    for patient, score in zip("abc", scores, strict=True)
                }
            ],
        )
        for name, scores in {"multi-site": federated_scores, "single-site": local_scores}.items()
    ]
    manifest = StudyManifest(study=Study(structures=["Heart"]), sites=["here"])
    enrollment = SimpleNamespace(site="here", manifest=manifest)
    write_patient_report(tmp_path / "page.html", enrollment, series, metric, lambda *_: [])
    html = (tmp_path / "page.html").read_text("utf-8")
    assert re.findall("<h3>(.*)</h3>", html) == expected_order
    assert "<b>single-site</b>, the best here" in html
