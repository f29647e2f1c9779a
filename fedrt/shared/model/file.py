"""Model files: safetensors files whose metadata holds the plan and provenance."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors
import safetensors.numpy

from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import Study
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import replace_file_atomically, validate_input_file
from fedrt.shared.model.weights import Weights
from fedrt.shared.records import VersionedRecord, serialize_as

MODEL_FILE_SUFFIX = ".safetensors"
MAX_MODEL_BYTES = 4 << 30

# AttributeError is for a dtype that NumPy lacks.
_MALFORMED_FILE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, RecursionError)


def write_tensors(
    path: Path, tensors: Weights, header: VersionedRecord, *, include_checksum: bool = False
) -> None:
    """Write `tensors` atomically, with `header` as metadata.

    Set `include_checksum` for files that users copy: an interrupted copy may end in zeros.
    """
    # safetensors writes the raw buffer, which would scramble a non-contiguous array.
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    fields = header.model_dump(mode="json")
    if include_checksum:  # in the same entry, since safetensors writes several in a random order
        fields["crc32"] = _compute_checksum(fields, tensors)
    with replace_file_atomically(path) as partial_path:
        try:
            safetensors.numpy.save_file(tensors, partial_path, {"fedrt": json.dumps(fields)})
        except safetensors.SafetensorError as error:
            if errno_match := re.search(r"os error (\d+)", str(error)):  # such as a full disk
                raise OSError(int(errno_match[1]), os.strerror(int(errno_match[1]))) from error
            raise


def read_tensors[Header: VersionedRecord](
    path: Path, header_type: type[Header]
) -> tuple[Weights, Header]:
    with _open_tensor_file(path) as (file, fields, crc32):
        record = header_type.from_json(json.dumps(fields), source_path=path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if crc32 is not None and crc32 != _compute_checksum(fields, tensors):
            raise ValueError("checksum mismatch")
    return tensors, record


def read_tensor_file_header[Header: VersionedRecord](
    path: Path, header_type: type[Header]
) -> Header:
    with _open_tensor_file(path) as (_, fields, _):
        return header_type.from_json(json.dumps(fields), source_path=path)


@contextmanager
def _open_tensor_file(path: Path) -> Iterator[tuple[Any, dict[str, Any], int | None]]:
    """Yield the open file, its header fields, and its CRC-32 if it has one."""
    validate_input_file(path, MAX_MODEL_BYTES, "a model file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            fields = dict(json.loads(file.metadata()["fedrt"]))
            yield file, fields, fields.pop("crc32", None)
    except (safetensors.SafetensorError, *_MALFORMED_FILE_ERRORS) as error:
        raise FedrtError(
            f"{path} is corrupt, or was not written by fedrt.",
            code="corrupt-file",
            hint="Restore it, or check the path.",
        ) from error


def _compute_checksum(header_fields: dict[str, Any], tensors: Weights) -> int:
    layout = {name: (array.dtype.str, array.shape) for name, array in tensors.items()}
    crc32 = zlib.crc32(json.dumps([header_fields, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        crc32 = zlib.crc32(tensors[name].data, crc32)
    return crc32


class ModelProvenance(VersionedRecord):
    version: str  # of fedrt
    run: str
    study: Study
    plan: Plan
    arm: str  # its path under models/
    strategy: str
    stage: str  # the selected trial and any recall retraining; empty for plain training
    round: int
    # Its keys are the sites that trained the model.
    held_out_fold_by_site: Annotated[dict[str, int | None], serialize_as("exposure")]
    scorers: tuple[str, ...]
    phantoms: bool

    @property
    def ensemble_name(self) -> str:
        """The name that all folds of an ensemble share, such as `single-site/clinic-a`."""
        return self.arm.rpartition("/")[0]


@dataclass(frozen=True)
class TrainedModel:
    weights: Weights
    provenance: ModelProvenance

    @staticmethod
    def get_path(run_directory: Path, model_name: str) -> Path:
        """Return the path of `model_name` in a coordinator's or site's `run_directory`."""
        return run_directory / "models" / (model_name + MODEL_FILE_SUFFIX)

    def save(self, run_directory: Path) -> None:
        path = self.get_path(run_directory, self.provenance.arm)
        write_tensors(path, self.weights, self.provenance, include_checksum=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(*read_tensors(path, ModelProvenance))


def list_model_files(directory: Path) -> list[Path]:
    """List model files recursively, ignoring hidden files such as desktop metadata."""
    paths = (path for path in directory.rglob("*") if path.suffix.lower() == MODEL_FILE_SUFFIX)
    return sorted(
        path
        for path in paths
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def load_ensemble(path: Path) -> list[TrainedModel]:
    """Load a model file, or a directory with the folds of one model."""
    files = list_model_files(path) if path.is_dir() else [path]
    if not (files and files[0].is_file()):
        raise FedrtError(
            f"There is no model at {path}.",
            code="model-not-found",
            hint="Pass a path such as RUN/models/multi-site.",
        )
    first_provenance = read_tensor_file_header(files[0], ModelProvenance)
    files_by_arm: dict[str, Path] = {}
    for file in files:
        provenance = read_tensor_file_header(file, ModelProvenance)
        if (provenance.run, provenance.ensemble_name) != (
            first_provenance.run,
            first_provenance.ensemble_name,
        ):
            raise FedrtError(
                f"{path} contains different models, not the folds of one model.",
                code="mixed-models",
                hint=f"Choose one, such as {files[0].parent} or {file.parent}.",
            )
        if (duplicate := files_by_arm.setdefault(provenance.arm, file)) != file:
            raise FedrtError(
                f"{duplicate} and {file} are the same fold, which would be counted twice.",
                code="duplicate-fold",
                hint="Remove one of them.",
            )
    return [TrainedModel.load(file) for file in files]


def compute_ensemble_label(models: list[TrainedModel]) -> str:
    """Return a label of at most 64 characters that identifies these weights in output files."""
    checksum = hashlib.sha256()
    for model in models:
        checksum.update(safetensors.numpy.save(model.weights))
    provenance = models[0].provenance
    origin = " PHANTOM-TRAINED" if provenance.phantoms else ""
    return (
        f"fedrt {provenance.version} {provenance.strategy:.20} {checksum.hexdigest()[:12]}{origin}"
    )
