"""Writes predictions to disk, in the format of the input scan."""

from pathlib import Path

from fedrt.client.data.case import Case
from fedrt.client.training.task import PredictedArrays
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    create_directory_atomically,
    encode_file_name,
    remove_abandoned_directories,
)

PREDICTION_INFO_FILE = "about.txt"


def resolve_case_directory(case: Case, output_directory: Path) -> Path:
    """Return the directory for the prediction of `case`. Raise if it already contains one."""
    parts = (encode_file_name(part) for part in (case.patient, case.label) if part)
    case_directory = output_directory.joinpath(*parts)
    if (case_directory / PREDICTION_INFO_FILE).exists():
        raise FedrtError(
            f"{case_directory} already contains a prediction.",
            code="output-exists",
            hint="Choose another --out, or remove it.",
        )
    return case_directory


def remove_abandoned_predictions(output_directory: Path) -> None:
    """Remove the partial predictions of killed processes, also from the patients' directories."""
    for directory in (output_directory, *output_directory.glob("[!.]*/")):
        remove_abandoned_directories(directory)


def write_prediction(
    arrays: PredictedArrays, case: Case, case_directory: Path, *, model_label: str
) -> tuple[Path, ...]:
    """Write `arrays` and their warnings atomically, and return the paths of the image files."""
    assert case.scan
    notice = f"Made by the model {model_label}. Unapproved, and for research only."
    paths: list[Path] = []
    with create_directory_atomically(
        case_directory, mode=PRIVATE_DIRECTORY_MODE
    ) as staging_directory:
        if arrays.masks:
            paths += case.scan.write_masks(arrays.masks, staging_directory, model_name=model_label)
        if arrays.synthetic_hu is not None:
            paths += case.scan.write_synthetic_ct(
                arrays.synthetic_hu, staging_directory, model_name=model_label
            )
        (staging_directory / PREDICTION_INFO_FILE).write_text(
            "\n".join([notice, *arrays.warnings, ""]), encoding="utf-8"
        )
    return tuple(case_directory / path.relative_to(staging_directory) for path in paths)
