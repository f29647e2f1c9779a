"""The site-local HTML report: per-patient scores, worst first, with previews. It is never sent."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path

from fedrt.client.data.rendering import PreviewImage
from fedrt.client.dataset.enrollment import EnrollmentRecord
from fedrt.client.training.scores import ScoreSeries, average_by_metric
from fedrt.shared.config.registry import FEDERATED_REFERENCE, TRAITS_BY_STRATEGY
from fedrt.shared.filesystem import PRIVATE_FILE_MODE, write_atomically
from fedrt.shared.schema.summaries import MetricSpec
from fedrt.shared.templating import load_template

ILLUSTRATED_PATIENT_COUNT = 4


def write_patient_report(
    path: Path,
    enrollment: EnrollmentRecord,
    series: Sequence[ScoreSeries],
    metric: MetricSpec,
    render_previews: Callable[[str, str], list[PreviewImage]],
) -> None:
    """Write the report. `render_previews(strategy, patient)` renders one patient's images.

    Patients are sorted by the federated model's score. Its previews appear next to those of the
    strategy with the best mean.
    """
    study = enrollment.manifest.study
    tables = {
        entry.variant.name: entry.mean_scores_by_patient
        for entry in series
        if entry.variant.is_base_strategy
    }
    if not tables:
        return
    reference = FEDERATED_REFERENCE if FEDERATED_REFERENCE in tables else next(iter(tables))
    totals = {
        name: {
            patient: average_by_metric(list(scores.values())).get(metric.name)
            for patient, scores in table.items()
        }
        for name, table in tables.items()
    }
    sort_keys = {
        name: {patient: -metric.to_cost(total or 0) for patient, total in scores.items()}
        for name, scores in totals.items()
    }
    candidates = [
        name
        for name in tables
        if name in study.strategies and not TRAITS_BY_STRATEGY[name].is_simulation_only
    ]
    best_strategy = max(
        candidates, key=lambda name: sum(sort_keys[name].values()), default=reference
    )
    patients = sorted(
        sort_keys[reference], key=lambda patient: (sort_keys[reference][patient], patient)
    )

    template = load_template(
        Path(__file__).with_suffix(".html"),
        filters={
            "base64": lambda content: base64.b64encode(content).decode(),
            "score": lambda value: (
                "" if value is None else f"{value:.{3 if abs(value) < 10 else 1}f}"
            ),
        },
    )
    html = template.render(
        site=enrollment.site,
        manifest=enrollment.manifest,
        metric=metric,
        reference=reference,
        patients=patients,
        totals=totals,
        scores=tables[reference],
        previews_by_patient={
            patient: {
                name: render_previews(name, patient)
                for name in dict.fromkeys((reference, best_strategy))
            }
            for patient in patients[:ILLUSTRATED_PATIENT_COUNT]
        },
    )
    write_atomically(path, html, mode=PRIVATE_FILE_MODE)
