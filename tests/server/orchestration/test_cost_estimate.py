import pytest

from fedrt.server.orchestration.cost_estimate import UnitCosts, estimate_workloads
from fedrt.shared.config.study import Study, StudyManifest

ONE_BYTE_MODEL = UnitCosts(step_s=1, score_s=0, model_bytes=1, scan_bytes=0, scan_count=1)


@pytest.mark.parametrize(
    ("strategy", "folds", "checkpoint_count"),
    [("multi-site", 2, 2), ("multi-site", 20, 10), ("single-site", 20, 2 * 6)],
)
def test_disk_estimate_covers_all_models_and_concurrent_checkpoints(
    strategy, folds, checkpoint_count
):
    study = Study(structures=("A",), strategies=(strategy,), folds=folds)
    workloads = estimate_workloads(StudyManifest(study=study, sites=("a",)), {"a": ONE_BYTE_MODEL})
    assert workloads["a"].disk_bytes == folds + 3 * checkpoint_count


@pytest.mark.parametrize(
    ("strategy", "transfer", "traffic_bytes"),
    [
        # Per fold: 10 downloads and uploads, 5 validation downloads and 1 scoring download.
        ("multi-site", "float32", 2 * (10 * 800 + 6 * 400)),
        ("multi-site", "float16", 2 * (10 * 300 + 6 * 200)),
        ("single-site", "float32", 0),
    ],
)
def test_compute_and_traffic_match_a_manual_calculation(strategy, transfer, traffic_bytes):
    training = {"rounds": 10, "local_steps": 3, "transfer": transfer}
    study = Study(structures=("A",), strategies=(strategy,), folds=2, training=training)
    costs = UnitCosts(step_s=0.5, score_s=2, model_bytes=400, scan_bytes=0, scan_count=8)
    workload = estimate_workloads(StudyManifest(study=study, sites=("a",)), {"a": costs})["a"]
    assert (workload.model_count, workload.step_count) == (2, 60)
    assert workload.device_s == 60 * 0.5 + 8 * 2  # each scan is scored once
    assert workload.traffic_bytes == traffic_bytes
