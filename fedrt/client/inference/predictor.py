"""Prediction for new scans with a trained model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrt.client.config import SiteSettings
from fedrt.client.data.case import Case
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.resampling import compute_patient_axis_order, validate_resampled_size
from fedrt.client.device import Device
from fedrt.client.inference.results import Prediction
from fedrt.client.inference.writer import (
    remove_abandoned_predictions,
    resolve_case_directory,
    write_prediction,
)
from fedrt.client.tasks.validation import create_validated_task
from fedrt.client.training.task import PredictedArrays
from fedrt.shared.config.plan import GeometrySummary
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.file import compute_ensemble_label, load_ensemble

MAX_SPACING_RATIO = 2.0
MIN_EXTENT_FRACTION = 1 / 3


class Predictor:
    """A model file, or an ensemble of folds, loaded once onto the site's device."""

    def __init__(self, model_path: Path, settings: SiteSettings) -> None:
        models = load_ensemble(model_path)
        self._settings = settings
        self.provenances = [model.provenance for model in models]
        self.label = compute_ensemble_label(models)
        study, plan = self.provenances[0].study, self.provenances[0].plan
        device = Device.from_name(settings.device, settings.threads)
        device.activate(deterministic=True)
        self.task = create_validated_task(study, plan, settings, device)
        try:
            self.networks = [self.task.create_network(model.weights) for model in models]
        except RuntimeError as error:
            raise FedrtError(
                f"The weights in {model_path} do not fit its plan.",
                code="weights-mismatch",
                hint="Restore the model.",
            ) from error

    def predict_case(self, case: Case) -> PredictedArrays:
        """Predict for one case, and write no file.

        Returns:
            Arrays on the scan's grid, with the site's structure names and all warnings.

        Raises:
            FedrtError: The scan is unusable, or too large at the plan's spacing.
        """
        issues = [issue for issue in case.issues if issue.scope == "image" or not case.scan]
        fatal_messages = [str(issue) for issue in issues if issue.is_fatal]
        if fatal_messages or not case.scan:
            raise FedrtError(" ".join(fatal_messages), code="unusable-scan")
        validate_resampled_size(case.scan.grid, self.task.plan)
        arrays = self.task.predict_case(self.networks, case)
        get_local_name = self._settings.get_local_structure_name
        masks = {get_local_name(name): mask for name, mask in arrays.masks.items()}
        warnings = [
            *map(str, issues),
            *_iter_geometry_warnings(case, self.task.plan.typical),
            *arrays.warnings,
        ]
        if empty_names := [name for name, mask in masks.items() if not mask.voxel_count]:
            warnings.append(
                f"The model found no {', '.join(empty_names)}. "
                "Check the body region, and the model's scores."
            )
        return replace(arrays, masks=masks, warnings=tuple(warnings))


def predict_scans(
    model_path: Path, settings: SiteSettings, output_directory: Path
) -> Iterator[Prediction]:
    """Write a prediction for each scan in `settings.data`. A failed scan yields its error."""
    assert settings.data
    remove_abandoned_predictions(output_directory)
    predictor = Predictor(model_path, settings)
    all_cases = find_cases(
        settings.data,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
    )
    if not (cases := list(filter(predictor.task.is_model_input, all_cases))):
        raise FedrtError(
            f"{settings.data} has only {all_cases[0].modality} scans, which are not this "
            "model's input modality.",
            code="wrong-modality",
            hint="If their modality is misdetected, see `fedrt check`.",
        )
    for case in cases:
        prediction = Prediction(patient=case.patient, label=case.label)
        try:
            case_directory = resolve_case_directory(case, output_directory)
            arrays = predictor.predict_case(case)
            paths = write_prediction(arrays, case, case_directory, model_label=predictor.label)
        except FedrtError as error:
            yield replace(prediction, error=str(error))
        else:
            yield replace(prediction, files=paths, warnings=arrays.warnings)


def _iter_geometry_warnings(case: Case, training_geometry: GeometrySummary | None) -> Iterator[str]:
    """Yield a warning for each property of the scan that is far from `training_geometry`."""
    if not (training_geometry and case.scan):
        return
    grid, prefix = case.scan.grid, "This scan is unlike the training data:"
    axis_order = compute_patient_axis_order(grid)
    spacing_mm = np.array(grid.spacing_mm)[axis_order]
    extent_mm = spacing_mm * np.array(grid.shape)[axis_order]
    if case.modality not in training_geometry.modalities:
        yield f"{prefix} it is a {case.modality}, and they were {training_geometry.modalities[0]}."
    if np.abs(np.log(spacing_mm / training_geometry.spacing_mm)).max() > np.log(MAX_SPACING_RATIO):
        expected = _format_size_mm(training_geometry.spacing_mm)
        yield f"{prefix} its voxels are {_format_size_mm(spacing_mm)}, against {expected}."
    if (extent_mm / training_geometry.extent_mm).min() < MIN_EXTENT_FRACTION:
        expected = _format_size_mm(training_geometry.extent_mm)
        yield f"{prefix} it covers {_format_size_mm(extent_mm)}, against {expected}."


def _format_size_mm(size_mm: Sequence[float] | np.ndarray) -> str:
    return " x ".join(f"{side:.3g}" for side in reversed(size_mm)) + " mm"
