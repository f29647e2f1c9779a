"""The GPU benchmark must run on torch and NumPy alone, and time what a study really does."""

import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedrt.client.device import Device
from fedrt.client.tasks import create_task
from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.strategies import build_study_arms

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CPU = Device(torch.device("cpu"), None, 1)
TORCH_ONLY_SCRIPT = """
import sys, types
from pathlib import Path
for name in "pydantic scipy flwr SimpleITK pydicom safetensors PIL typer rich monai".split():
    sys.modules[name] = None
import gpu
work, device = gpu.work, gpu.Device.from_name("cpu", 1)
patient = work.SyntheticPatient((32, 16, 16), Path(sys.argv[1]))
recipes = work.build_volume_recipe("paper", 16, (4, 4)), work.build_slice_recipe("fast", 16)
builders = {
    "volumes": lambda: work.SegmentationWorkload(recipes[0], patient, device),
    "slices": lambda: work.CycleGanWorkload(recipes[1], patient, device),
}
gpu.print_table("Tiny", "volumes", builders, 1, device)
"""


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("gpu_work")


def make_study_and_plan(workloads, task, recipe, **plan):
    changes = {"structures": list("ABCDE"), "training": {"batch_size": 2}}
    study = Study(
        task=task,
        recipe=recipe,
        strategies=["single-site"],
        plan=plan,
        **(changes if task == "segmentation" else {}),
    )
    geometry = GeometrySummary(spacing_mm=workloads.SPACING_MM, extent_mm=(320, 512, 512))
    hardware = HardwareSummary(kind="cuda", memory_gb=16)
    site = EnrolledSite(n_patients=9, n_scans=9, geometry=geometry, hardware=hardware)
    return study, derive_plan(study, [site])


def test_benchmark_runs_with_only_torch_and_numpy(tmp_path):
    command = [sys.executable, "-c", TORCH_ONLY_SCRIPT, tmp_path]
    result = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[2:]] == ["volumes", "slices"]


@pytest.mark.parametrize("name", ["fast", "paper"])
@pytest.mark.parametrize("side", [192, 256, 512])
def test_recipe_matches_a_gpu_study(workloads, name, side):
    if side == 512:
        recipe, (study, plan) = (
            workloads.build_slice_recipe(name, 512),
            make_study_and_plan(workloads, "cbct-to-ct", name),
        )
    else:
        recipe = workloads.build_volume_recipe(name, side)
        study, plan = make_study_and_plan(workloads, "segmentation", name, patch=(side, side, 32))
    for table, values in vars(recipe).items():
        expected = plan if table == "plan" else getattr(study, table)
        assert vars(values) == {key: getattr(expected, key) for key in vars(values)}


@pytest.mark.parametrize("task_name", ["segmentation", "cbct-to-ct"])
def test_workload_loss_equals_the_task_loss(workloads, task_name, tmp_path):
    patient = workloads.SyntheticPatient((32, 16, 16), tmp_path)
    depth, workload_class, case = {
        "segmentation": (8, workloads.SegmentationWorkload, patient.volume),
        "cbct-to-ct": (1, workloads.CycleGanWorkload, patient.slices),
    }[task_name]
    study, plan = make_study_and_plan(
        workloads, task_name, "paper", patch=(16, 16, depth), channels=(4, 4), dropout=0
    )
    device = replace(CPU, autocast_dtype=torch.bfloat16)
    task = create_task(study, plan, device)
    arm = next(iter(build_study_arms(StudyManifest(study=study, sites=["one"])).values()))
    recipe = SimpleNamespace(plan=plan, training=study.training, synthesis=study.synthesis)
    rng = np.random.default_rng(0)
    batch = task.sample_batch([[case]], arm.schedule.batch_size, rng)
    expected = task.compute_loss(task.create_network().train(), batch, arm, rng).sum()
    assert workload_class(recipe, patient, device).compute_loss() == expected


def test_busy_time_counts_overlapping_kernels_once(workloads):
    assert import_module("gpu").compute_union_length([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
