import io
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.inference.predictor import Predictor, predict_scans
from fedrt.client.privacy.egress import Egress
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage
from fedrt.client.tasks.cbct_to_ct.inference import synthesize_ct
from fedrt.client.tasks.cbct_to_ct.sampling import sample_slice_batch
from fedrt.client.tasks.cbct_to_ct.task import CbctToCtTask
from fedrt.shared.config.presets import render_preset_study
from fedrt.shared.config.study import Study
from fedrt.shared.errors import ErrorCode, FedrtError
from fedrt.shared.model.file import TrainedModel
from fedrt.shared.model.weights import SCALE_SUFFIX, deserialize_weights
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from tests.client.tasks.cbct_to_ct.sites import (
    CPU,
    GRID,
    make_cbct_plan,
    make_cbct_study,
    make_cbct_task,
    make_ct_and_cbct,
    write_cbct_patient,
    write_cbct_sites,
)
from tests.errors import raises_code
from tests.simulations.hospitals import read_csv_rows, run_simulation

STRATEGIES = {"strategies": ["multi-site", "fine-tune"]}
STUDY = make_cbct_study(**STRATEGIES)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_cbct_sites(tmp_path_factory.mktemp("data"), north=5, south=5)


@pytest.fixture(scope="module")
def uninterrupted_run(sites, tmp_path_factory):
    run_simulation(STUDY, sites, run_directory := tmp_path_factory.mktemp("uninterrupted"))
    return run_directory


@pytest.fixture(scope="module")
def trained_run(sites, tmp_path_factory):
    training = {"rounds": 1, "local_steps": 80, "batch_size": 2}
    study = make_cbct_study(
        strategies=["single-site"], training=training, plan={"channels": (16, 16)}
    )
    run_simulation(
        study, {"north": sites["north"]}, run_directory := tmp_path_factory.mktemp("trained")
    )
    return run_directory


def read_weight_bytes(run_directory):
    models = map(TrainedModel.load, (run_directory / "models").rglob("*.safetensors"))
    return {
        model.provenance.arm: {name: array.tobytes() for name, array in model.weights.items()}
        for model in models
    }


def preprocess_cases(task, data_directory):
    cases, preprocessed_cases = (
        find_cases(
            data_directory,
            aliases=SiteSettings.from_data_path(data_directory).aliases,
            dicom_config=SiteSettings.from_data_path(data_directory).dicom,
        ),
        [],
    )
    for index, case in enumerate(cases):
        (cache := data_directory.with_name(f"{data_directory.name}-cache-{index}")).mkdir()
        task.preprocess_case(case, [sibling for sibling in cases if sibling is not case], cache)
        preprocessed_cases.append(task.load_preprocessed_case(cache))
    return preprocessed_cases


def test_training_halves_error_of_held_out_patients(sites, trained_run):
    cases = read_csv_rows(trained_run / "sites/north/cases.csv")
    mae = {
        (row["strategy"], row["patient"]): float(row["value"])
        for row in cases
        if row["metric"] == "mae"
    }
    for index in range(5):
        ct, cbct = make_ct_and_cbct([0, index])
        uncorrected_mae = np.abs(ct - cbct).mean()
        assert mae["uncorrected", f"north{index}"] == pytest.approx(uncorrected_mae, rel=0.01)
        assert mae["single-site", f"north{index}"] < uncorrected_mae / 2


@pytest.mark.parametrize("step_count", [11, 21])
def test_resumed_run_equals_uninterrupted_run(
    sites, uninterrupted_run, tmp_path, monkeypatch, step_count
):
    compute_loss, steps = CbctToCtTask.compute_loss, iter(range(step_count))

    def fail_after_steps(*arguments):
        if next(steps, None) is None:
            raise FedrtError("Injected failure.", code="injected")
        return compute_loss(*arguments)

    with monkeypatch.context() as patch, raises_code("injected"):
        patch.setattr(CbctToCtTask, "compute_loss", fail_after_steps)
        run_simulation(STUDY, sites, tmp_path)
    run_simulation(STUDY, sites, tmp_path)
    assert len(read_weight_bytes(uninterrupted_run)) == 6
    assert read_weight_bytes(tmp_path) == read_weight_bytes(uninterrupted_run)


@pytest.mark.parametrize("averaged", [False, True])
def test_local_tensors_are_in_no_message_or_model(sites, tmp_path, monkeypatch, averaged):
    process_request, sent_weights = Egress.process_request, []

    def record_request(*arguments):
        reply, payload = process_request(*arguments)
        sent_weights.extend([deserialize_weights(payload)] if payload else [])
        return reply, payload

    monkeypatch.setattr(Egress, "process_request", record_request)
    study = make_cbct_study(**STRATEGIES, synthesis={"average_discriminators": averaged})
    run_simulation(study, sites, tmp_path)
    models = [TrainedModel.load(path).weights for path in tmp_path.rglob("fold-?.safetensors")]
    all_names = set(make_cbct_task(study).create_network().state_dict())
    local_names = {
        name for name in all_names if "pool" in name or ("discriminator" in name and not averaged)
    }
    assert len(local_names) == (4 if averaged else 20)
    assert len(sent_weights) > 8 and len(models) > 6
    assert all(
        {name.removesuffix(SCALE_SUFFIX) for name in weights} == all_names - local_names
        for weights in sent_weights + models
    )


def test_held_out_patient_does_not_affect_weights(sites, uninterrupted_run, tmp_path):
    split = read_csv_rows(uninterrupted_run / "sites/north/splits.csv")
    patient = next(row["patient"] for row in split if (row["fold"], row["role"]) == ("1", "test"))
    shutil.copytree(sites["north"], tmp_path / "north")
    shutil.rmtree(tmp_path / "north" / patient)
    write_cbct_patient(tmp_path / "north" / patient, 99)
    run_simulation(STUDY, sites | {"north": tmp_path / "north"}, tmp_path / "run")
    before, after = read_weight_bytes(uninterrupted_run), read_weight_bytes(tmp_path / "run")
    assert {arm for arm in before if before[arm] == after[arm]} == {
        arm for arm in before if arm.endswith("fold-1")
    }


def test_failed_reference_is_excluded_and_unpaired_cbct_is_kept(sites, tmp_path):
    shutil.copytree(sites["north"], data := tmp_path / "north")
    write_cbct_patient(data / "unpaired", 20, has_reference=False)
    write_cbct_patient(data / "wrong", 21, has_reference=False)
    write_volume(np.full(GRID.shape, -1000, np.int16), GRID, data / "wrong/reference.nii.gz")
    run_simulation(make_cbct_study(strategies=["single-site"]), {"north": data}, tmp_path / "run")
    site = tmp_path / "run/sites/north"
    (excluded_row,) = read_csv_rows(site / "left_out.csv")
    assert excluded_row["patient"] == "wrong" and "no patient" in excluded_row["reason"]
    scan_rows = {row["patient"]: row for row in read_csv_rows(site / "scans.csv")}
    assert (scan_rows["unpaired"]["method"], scan_rows["north0"]["method"]) == ("none", "hospital")
    assert float(scan_rows["north0"]["correlation_after"]) > 0.8
    assert {row["patient"] for row in read_csv_rows(site / "cases.csv")} == {
        f"north{index}" for index in range(5)
    }


def test_site_without_pairs_trains(sites, tmp_path):
    for index in range(6):
        write_cbct_patient(tmp_path / f"west/treated{index}", [5, index], has_reference=False)
        write_volume(
            make_ct_and_cbct([6, index])[0], GRID, tmp_path / f"west/planned{index}/ct.nii.gz"
        )
    run_simulation(STUDY, {"north": sites["north"], "west": tmp_path / "west"}, tmp_path / "run")
    models = read_weight_bytes(tmp_path / "run")
    assert models["fine-tune/west/fold-1"] != models["multi-site/fold-1"]
    assert not read_csv_rows(tmp_path / "run/sites/west/cases.csv")


def test_batch_pairs_cbct_only_with_its_reference(tmp_path):
    task = make_cbct_task(STUDY)
    ramp = np.arange(GRID.shape[0], dtype=np.int16)[:, None, None]
    ct, _ = make_ct_and_cbct(0)
    write_volume(ct + 50 * ramp * (ct > 0), GRID, tmp_path / "paired/reference.nii.gz")
    write_volume(ct + 50 * ramp * (ct > 0) + 7, GRID, tmp_path / "paired/cbct.nii.gz")
    write_cbct_patient(tmp_path / "unpaired", 1, has_reference=False)
    write_volume(ct, GRID, tmp_path / "planned/ct.nii.gz")
    paired, unpaired, planned = (
        preprocess_cases(task, tmp_path / name) for name in ("paired", "unpaired", "planned")
    )

    def sample_batch(*patients):
        return sample_slice_batch(
            patients, 40, (24, 36), np.random.default_rng(0), CPU.torch_device
        )

    batch = sample_batch(paired, unpaired)
    assert 10 < batch.is_paired.sum() < 30
    tissue = (batch.reference > 0) & batch.is_paired[:, None, None, None]
    assert (batch.cbct - batch.reference)[tissue].unique().tolist() == [7]
    assert (batch.ct - batch.reference)[tissue].abs().mean() > 50
    batch = sample_batch(unpaired, planned)
    assert not batch.is_paired.any() and batch.ct.max() > 600
    assert (batch.ct[~batch.fov_mask] == -1000).all()
    for patient, missing in ((unpaired, "usable CT"), (planned, "usable CBCT")):
        with raises_code(ErrorCode.BAD_DATA, match=missing):
            sample_batch(patient)


def test_synthesis_preserves_fine_detail_at_new_contrast():
    grid = VoxelGrid.from_spacing((2, 112, 120), (8.0, 2.0, 2.0))
    rng = np.random.default_rng(0)
    hu = gaussian_filter(rng.normal(0, 8000, grid.shape), (0, 6, 6)) + rng.normal(0, 40, grid.shape)
    cbct = CbctImage(hu.clip(-600).astype(np.int16), np.ones(grid.shape, bool), 0, grid)
    plan = make_cbct_plan(STUDY)
    assert np.array_equal(synthesize_ct([torch.clone], cbct, plan, CPU), cbct.hu)
    ensemble = [lambda hu: 1.4 * hu, lambda hu: 1.6 * hu + 100]
    assert np.abs(synthesize_ct(ensemble, cbct, plan, CPU) - (1.5 * cbct.hu + 50)).mean() < 3


def test_predictions_and_previews_are_invariant_to_storage_format(trained_run, tmp_path):
    ct, cbct = make_ct_and_cbct(30)
    transposed = VoxelGrid(
        GRID.shape[::-1],
        GRID.origin_mm + (GRID.shape[1] - 1) * GRID.axis_vectors_mm[1],
        GRID.axis_vectors_mm[::-1] * [[1], [-1], [1]],
    )
    data = tmp_path / "data"
    for name, hu in (("cbct", cbct), ("reference", ct)):
        write_volume(hu, GRID, data / f"upright/{name}.nii.gz")
        write_volume(hu.T[:, ::-1].copy(), transposed, data / f"turned/{name}.nii.gz")
    write_volume(ct, GRID, data / "planned/ct.nii.gz")
    write_dicom_case(cbct, {}, GRID, data / "dicom", patient="dicom", modality="CBCT")

    model, images = trained_run / "models/single-site/north", {}
    for result in predict_scans(model, SiteSettings.from_data_path(data), tmp_path / "out"):
        files = [sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in result.files]
        images[result.patient] = np.concatenate(files)
    assert images.keys() == {"upright", "turned", "dicom"}
    assert np.abs(images["upright"] - ct).mean() < np.abs(cbct - ct).mean() / 2
    assert np.array_equal(images["dicom"], images["upright"])
    assert np.array_equal(images["turned"][:, ::-1].T, images["upright"])

    task = make_cbct_task(STUDY)
    upright, transposed = (
        task.render_previews([task.create_network()], preprocess_cases(task, data / name)[0])
        for name in ("upright", "turned")
    )
    assert upright == transposed
    before, after, reference, difference = (
        np.mean(Image.open(io.BytesIO(preview.jpeg))) for preview in upright
    )
    assert before == after < reference and difference < 127


def test_predictor_returns_arrays_without_model_files(trained_run, tmp_path):
    ct, cbct = make_ct_and_cbct(31)
    write_volume(cbct, GRID, tmp_path / "data/cbct.nii.gz")
    settings = SiteSettings.from_data_path(tmp_path / "data")
    model_path = shutil.copytree(trained_run / "models/single-site/north", tmp_path / "model")
    predictor = Predictor(model_path, settings)
    shutil.rmtree(model_path)
    (case,) = find_cases(tmp_path / "data", aliases=settings.aliases, dicom_config=settings.dicom)
    synthetic_hu = predictor.predict_case(case).synthetic_hu
    assert np.abs(synthetic_hu - ct).mean() < np.abs(cbct - ct).mean() / 2
    assert [path.name for path in tmp_path.rglob("*.*")] == ["cbct.nii.gz"]


def test_scan_of_air_gets_no_prediction(trained_run, tmp_path):
    air = np.random.default_rng(0).normal(-1000, 40, GRID.shape).astype(np.int16)
    write_volume(air, GRID, tmp_path / "data/cbct.nii.gz")
    settings = SiteSettings.from_data_path(tmp_path / "data")
    model_path = trained_run / "models/single-site/north"
    (case,) = find_cases(tmp_path / "data", aliases=settings.aliases, dicom_config=settings.dicom)
    with raises_code("no-body-found"):
        Predictor(model_path, settings).predict_case(case)
    (prediction,) = predict_scans(model_path, settings, tmp_path / "out")
    assert prediction.error and not prediction.files
    assert not (tmp_path / "out").exists()


def test_preset_lists_the_defaults(tmp_path):
    lines = render_preset_study("CBCT_to_CT").splitlines()
    shown = [line.removeprefix("# ") for line in lines if " = " in line or line.startswith("[")]
    path = tmp_path / "study.toml"
    path.write_text("\n".join(line for line in shown if not line.startswith(("sources", "recipe"))))
    assert Study.from_toml_file(path) == Study(task="cbct-to-ct")
