"""Small synthetic CBCT sites, and their study, plan and task."""

from functools import partial

import numpy as np

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.device import Device
from fedrt.client.tasks import create_task
from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.config.study import Study
from fedrt.shared.schema.messages import EnrolledSite
from tests.simulations import hospitals

GRID = VoxelGrid.from_spacing((6, 28, 30), (8.0, 8.0, 8.0))
CPU = Device.from_name("cpu", 1)


def make_ct_and_cbct(seed):
    """Make a CT of a body with bone and gas, and a CBCT with low contrast and cupping."""
    rng = np.random.default_rng(seed)
    z, y, x = np.indices(GRID.shape)
    a, b, c = rng.uniform(-1.5, 1.5, 3)
    radius = np.hypot((y - 14) / (9 + a), (x - 15) / (11 + b))
    ct = np.where(radius < 1, 30.0, -1000)
    ct[np.hypot(y - 17 - c, x - 11 - z / 3) < 2.5] = 700
    ct[np.hypot(y - 11, x - 18 - c) < 2] = -900
    cbct = -950 + (ct + 1000) * (0.6 + 0.2 * radius.clip(max=1) ** 2) + rng.normal(0, 5, GRID.shape)
    return (ct + rng.normal(0, 2, GRID.shape)).astype(np.int16), cbct.astype(np.int16)


def write_cbct_patient(patient_directory, seed, *, has_reference=True):
    ct, cbct = make_ct_and_cbct(seed)
    write_volume(cbct, GRID, patient_directory / "cbct.nii.gz")
    if has_reference:
        write_volume(ct, GRID, patient_directory / "reference.nii.gz")


write_cbct_sites = partial(hospitals.write_tiny_sites, patient_writer=write_cbct_patient)


def make_cbct_study(**overrides):
    return Study.model_validate(
        {
            "task": "cbct-to-ct",
            "folds": 2,
            "training": {"rounds": 2, "local_steps": 2, "batch_size": 2},
            "plan": {"channels": (4, 4)},
            "synthesis": {"pool_size": 3},
        }
        | overrides
    )


def make_cbct_plan(
    study, spacing_mm=GRID.spacing_mm, extent_mm=(40, 220, 240), hardware_kind="cpu"
):
    geometry = GeometrySummary(spacing_mm=spacing_mm, extent_mm=extent_mm)
    site = EnrolledSite(
        n_patients=9, n_scans=9, geometry=geometry, hardware=HardwareSummary(kind=hardware_kind)
    )
    return derive_plan(study, [site])


def make_cbct_task(study):
    return create_task(study, make_cbct_plan(study), CPU)
