"""Fuzz targets: a valid file of each format that fedrt reads, its reader, and byte mutations."""

import gzip
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from pydicom import uid

from fedrt.client.config import SiteSettings
from fedrt.client.data.dicom.registration import find_registration_matrix
from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort, compute_typical_geometry
from fedrt.shared.config.study import Study
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.file import ModelProvenance, TrainedModel, load_ensemble
from tests.client.data.dicom.cone_beams import write_registration
from tests.client.data.dicom.exports import CtSeriesFixture, make_box_contours, write_dataset
from tests.client.data.volumes import builders
from tests.shared.models import make_trained_model

NUMERIC_TOKENS = [
    b"0",
    b"-1",
    b"1e99",
    b"1e-99",
    b"nan",
    b"inf",
    b"65536",
    b"9" * 20,
    b"",
    b"2",
    b"4",
]
LITERAL_TOKENS = [
    b"true",
    b"[]",
    b"{}",
    b"null",
    b'""',
    b"[[1]]",
    b'{"a":1}',
    b"{a=1}",
    b"1.5",
    b"\\ud800",
]
BINARY_LENGTH_VALUES = [
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\1\0",
    b"\0\0\xc0\x7f",
    b"\0\x80",
]
HEADER_FIELD_PREFIXES = [  # of NRRD and MHA headers
    *(b"byte skip: ", b"line skip: ", b"block size: ", b"space dimension: ", b"data file: "),
    *(b"HeaderSize = ", b"CompressedDataSize = ", b"NDims = ", b"ElementNumberOfChannels = "),
    *(b"BinaryData = ", b"CompressedData = ", b"ElementSize = ", b"ElementNBits = ", b"Name = "),
]
STUDY_TOML = """task = "segmentation"
structures = ["Heart", "Lung_L"]
strategies = ["multi-site", "source"]
sources = ["north"]
recipe = "fast"
folds = 3
[training]
rounds = 20
learning_rate = 0.01
[plan]
patch = [32, 32, 16]
[experiments]
sizes = [5, 10]
"""
SITE_TOML = """data = "export"
device = "cpu"
[aliases]
Bladder = ["Vescica"]
[policy]
min_patients = 5
[dicom]
cbct = ["Linac 3"]
roi_types = { Prostata = "CTV" }
"""


class FuzzTarget(NamedTuple):
    path: Path
    read_file: Callable[[], object]  # results are compared for equality
    mutable_byte_count: int | None = None  # from the start; the rest is pixels


def mutate_file_content(content, rng):
    offset, length = int(rng.integers(len(content))), int(rng.geometric(0.15))

    def choose_option(options):
        return options[rng.integers(len(options))]

    match rng.integers(9):
        case 0 | 1:
            return content[:offset] + rng.bytes(1) + content[offset + 1 :]
        case 2:
            return (
                content[:offset]
                + (replacement := choose_option(BINARY_LENGTH_VALUES))
                + content[offset + len(replacement) :]
            )
        case 3:
            return content[:offset] + content[offset + length :]
        case 4:
            return content[: offset + length] + content[offset:]
        case 5 if matches := list(re.finditer(rb'"[^"\n]*"|\[[^]\n]*\]|[\w.-]+', content)):
            start, end = choose_option(matches).span()
            return (
                content[:start]
                + choose_option([*LITERAL_TOKENS, *NUMERIC_TOKENS, choose_option(matches)[0]])
                + content[end:]
            )
        case 6:
            offset = content.rfind(b"\n", 0, offset) + 1
            return (
                content[:offset]
                + choose_option(HEADER_FIELD_PREFIXES)
                + choose_option(NUMERIC_TOKENS)
                + b"\n"
                + content[offset:]
            )
        case _ if matches := list(re.finditer(rb"-?\d[\d.]*", content)):
            (start, end), replacement = choose_option(matches).span(), choose_option(NUMERIC_TOKENS)
            if b"\0" in content:  # binary formats store lengths, so preserve them
                replacement = replacement.ljust(end - start)[: end - start]
            return content[:start] + replacement + content[end:]
    return content[:offset]


def iter_fuzz_outcomes(target, rng):
    """Yield mutated contents endlessly, each with `unchanged`, `changed` or `rejected`."""
    expected, stored_content = target.read_file(), target.path.read_bytes()
    is_compressed = target.path.suffix == ".gz"
    valid_content = gzip.decompress(stored_content) if is_compressed else stored_content
    mutable_prefix = valid_content[: target.mutable_byte_count]
    while True:
        content = mutable_prefix
        for _ in range(rng.geometric(0.7)):
            content = mutate_file_content(content or b" ", rng)
        content += valid_content[len(mutable_prefix) :]
        target.path.write_bytes(gzip.compress(content) if is_compressed else content)
        try:
            yield content, "unchanged" if target.read_file() == expected else "changed"
        except FedrtError:
            yield content, "rejected"


def read_cohort_digests(data_directory):
    cases = find_cases(data_directory, structures=["Box"])
    cohort = Cohort.from_cases(cases)
    if not cohort.scans:
        raise FedrtError(str(cohort.excluded_scans))
    compute_typical_geometry(cases)
    return [scan.content_digest for scan in cohort.scans]


def _make_dicom_target_factory(mutated_part, transfer_syntax=uid.ExplicitVRLittleEndian):
    def make_target(directory):
        ct = CtSeriesFixture(directory, depths_mm=(-1.5, 1.5, 4.5, 7.5), syntax=transfer_syntax)
        image = ct.convert_to_enhanced_ct() if mutated_part == "frames" else ct.paths[1]
        dataset = ct.make_structure_set({"Empty": [], "Box": make_box_contours()})
        for element in dataset.iterall():
            if element.VR == "SQ" and transfer_syntax == uid.ImplicitVRLittleEndian:
                element.is_undefined_length = True
        contours = write_dataset(dataset, directory / "rs.dcm", transfer_syntax)
        if mutated_part == "contours":
            return FuzzTarget(contours, lambda: read_cohort_digests(directory))
        start = image.read_bytes().index(b"\xe0\x7f\x10\0") + 12
        return FuzzTarget(image, lambda: read_cohort_digests(directory), start)

    return make_target


def _make_prediction_target(directory):
    source = CtSeriesFixture(directory / "ct", depths_mm=(0, 3)).paths[0]

    def write_predictions():
        shutil.rmtree(directory / "out", ignore_errors=True)
        for case in find_cases(directory / "ct"):
            if case.scan:
                case.scan.write_masks({}, directory / "out", model_name="m")
                case.scan.write_synthetic_ct(case.scan.read_hu(), directory / "out", model_name="m")

    return FuzzTarget(source, write_predictions, source.read_bytes().index(b"\xe0\x7f\x10\0"))


def _make_registration_target(directory):
    shift = np.eye(4) + np.outer([10.5, -3, 20, 0], [0, 0, 0, 1])
    write_registration(
        path := directory / "reg", "1.2", {"1.2": [np.eye(4)], "1.3": [shift, shift]}
    )

    def read_matrix():
        if (matrix := find_registration_matrix("1.3", "1.2", [path])) is None:
            raise FedrtError("There is no match.")
        return matrix.tolist()

    return FuzzTarget(path, read_matrix)


def _make_volume_target_factory(suffix, mutated_file_stem, compress):
    def make_target(directory):
        (directory / "pt1").mkdir()
        for name, voxels in {
            "ct": builders.make_ct_array(),
            "Box": builders.make_organ_mask(),
        }.items():
            sitk.WriteImage(
                builders.make_itk_image(voxels), directory / f"pt1/{name}{suffix}", compress
            )
        return FuzzTarget(
            directory / f"pt1/{mutated_file_stem}{suffix}",
            lambda: read_cohort_digests(directory),
            420,
        )

    return make_target


def _make_dataset_json_target(directory):
    builders.write_volume_layout(directory, "imagesTr/pt1_0000.nii", "labelsTr/pt1.nii")
    labels = {"background": 0, "Box": 1, "Both": [1, 2]}
    (path := directory / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "CT"}, "labels": labels})
    )
    return FuzzTarget(path, lambda: read_cohort_digests(directory))


def _make_settings_target_factory(settings_type, text):
    def make_target(directory):
        (path := directory / "settings.toml").write_text(text)
        return FuzzTarget(path, lambda: settings_type.from_toml_file(path))

    return make_target


def _make_model_target(directory):
    make_trained_model().save(directory)

    def read_model():
        (model,) = load_ensemble(directory)
        return model.provenance, {name: array.tolist() for name, array in model.weights.items()}

    return FuzzTarget(TrainedModel.get_path(directory, "multi-site/fold-1"), read_model)


def _make_record_target(directory):
    make_trained_model().provenance.save(path := directory / "record.json")
    return FuzzTarget(path, lambda: ModelProvenance.load(path))


FUZZ_TARGET_FACTORIES = {
    "slice": _make_dicom_target_factory("slice"),
    "implicit slice": _make_dicom_target_factory("slice", uid.ImplicitVRLittleEndian),
    "frames": _make_dicom_target_factory("frames"),
    "contours": _make_dicom_target_factory("contours"),
    "open-ended contours": _make_dicom_target_factory("contours", uid.ImplicitVRLittleEndian),
    "prediction": _make_prediction_target,
    "registration": _make_registration_target,
    "NIfTI": _make_volume_target_factory(".nii.gz", "ct", True),
    "NIfTI mask": _make_volume_target_factory(".nii", "Box", False),
    "NRRD": _make_volume_target_factory(".nrrd", "ct", False),
    "NRRD mask": _make_volume_target_factory(".nrrd", "Box", True),
    "MHA": _make_volume_target_factory(".mha", "ct", False),
    "MHA mask": _make_volume_target_factory(".mha", "Box", True),
    "dataset.json": _make_dataset_json_target,
    "study": _make_settings_target_factory(Study, STUDY_TOML),
    "site": _make_settings_target_factory(SiteSettings, SITE_TOML),
    "model": _make_model_target,
    "record": _make_record_target,
}
