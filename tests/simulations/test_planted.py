"""Recommendations detect a contouring style that differs at one phantom site."""

import pytest

from fedrt.client.data.volumes.io import write_volume
from fedrt.server.analysis.verdicts import recommend_models
from fedrt.shared.config.presets import STRUCTURES_BY_PRESET
from fedrt.shared.config.study import Study
from fedrt.simulations.phantoms.patients import make_ct_phantom
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES
from tests.simulations.hospitals import run_simulation

# Patient count, and the rectum's top above the femoral heads in mm. Sites are otherwise equal.
SITES = {"north": (24, 56), "south": (24, 56), "large": (30, 10), "tiny": (6, 56)}


@pytest.mark.slow
def test_large_atypical_site_gets_a_local_model_and_small_site_the_federated_one(tmp_path):
    for seed, (site, (patient_count, top_mm)) in enumerate(SITES.items()):
        profile = SITE_PROFILES[0]._replace(
            contouring_style=SITE_PROFILES[0].contouring_style._replace(rectum_top_mm=top_mm)
        )
        for patient_index in range(patient_count):
            hu, masks, grid = make_ct_phantom("male-pelvis", profile, patient_index, seed=seed)
            patient_directory = tmp_path / site / f"phantom-{patient_index}"
            write_volume(hu, grid, patient_directory / "ct.nii.gz")
            for name, mask in masks.items():
                write_volume(mask.to_dense(grid.shape), grid, patient_directory / f"{name}.nii.gz")
    study = Study(
        structures=STRUCTURES_BY_PRESET["male-pelvis"],
        strategies=["multi-site", "single-site", "fine-tune"],
        folds=2,
        training={"rounds": 10, "local_steps": 20, "batch_size": 2},
        plan={"patch": (32, 32, 24), "channels": (16, 32, 48)},
    )
    results = run_simulation(study, {site: tmp_path / site for site in SITES}, tmp_path / "run")
    recommended = {
        (recommendation.site, recommendation.structure): recommendation.strategy
        for recommendation in recommend_models(results)
    }
    assert recommended["large", "Rectum"] in ("fine-tune", "single-site")
    assert recommended["large", "Bladder"] == "multi-site"
    assert {strategy for (site, _), strategy in recommended.items() if site == "tiny"} == {
        "multi-site"
    }
