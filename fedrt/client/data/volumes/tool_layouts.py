"""Directory layouts of MONAI Label, dcm2niix, med-imagetools, SynthRAD and BIDS."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedrt.client.data.case import Case, DataIssue
from fedrt.client.data.volumes import naming, path_names
from fedrt.client.data.volumes.header import get_volume_stem
from fedrt.client.data.volumes.io import read_volume_header
from fedrt.client.data.volumes.nnunet import MAX_DATASET_JSON_BYTES
from fedrt.client.data.volumes.path_names import ScanIdentity, identify_sibling_names
from fedrt.client.data.volumes.scan import LabelDefinitions, LabelMapScan, VolumeScan
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import validate_input_file

DATASTORE_FILE = "datastore_v2.json"
UNNAMED_STRUCTURE = "label"


@dataclass(frozen=True)
class PairedDataset:
    directory: Path
    patient: str | None  # set if all images are scans of one patient
    images: Sequence[Path]
    label_files: Mapping[str, Sequence[tuple[str, Path]]]  # name and path, by image stem
    volumes: Sequence[Path]  # including MONAI Label's other tags, which hold unreviewed output


def iter_paired_datasets(volumes: Sequence[Path], data_directory: Path) -> Iterator[PairedDataset]:
    """Yield each directory whose images `X` or `images/X` have label files named after them.

    These are `labels/final/X`, `labels/X`, `labels/X/Heart` or, in a flat cohort, `X_seg`.
    """
    images, label_files, nested_files = defaultdict(list), defaultdict(list), defaultdict(list)
    root_depth = len(data_directory.parts)
    flat_directories = _find_flat_directories(volumes, data_directory)
    for path in volumes:
        *_, grandparent_name, parent_name, _ = ("", "", *path.parts[root_depth:])
        if naming.is_mask_directory_name(grandparent_name):
            nested_files[path.parents[2]].append(path)
        elif naming.is_mask_directory_name(parent_name):
            label_files[path.parents[1]].append(path)
        elif path.parent in flat_directories and naming.is_mask_name(get_volume_stem(path)):
            label_files[path.parent].append(path)
        else:
            images[path.parents[naming.is_image_directory_name(parent_name)]].append(path)
    for directory, image_paths in images.items():
        nested_paths, label_paths = nested_files[directory], label_files[directory]
        if not (nested_paths or label_paths):
            continue
        stems = set(map(get_volume_stem, image_paths))
        final_paths = [path for path in nested_paths if path.parent.name == "final"]
        files_by_stem = _pair_label_files(stems, final_paths or label_paths, nested_paths)
        is_datastore = any(
            path.parents[1].name == "labels" and get_volume_stem(path) in stems
            for path in nested_paths
        )
        is_cohort = len(stems.intersection(files_by_stem)) > 1
        is_patient = directory != data_directory and _is_patient_directory(directory, stems)
        if is_datastore or (is_cohort and not path_names.are_scans_of_one_patient(stems)):
            paired_paths = [path for files in files_by_stem.values() for _, path in files]
            yield PairedDataset(
                directory,
                directory.name if is_patient else None,
                image_paths,
                files_by_stem,
                [*image_paths, *paired_paths, *(nested_paths if is_datastore else ())],
            )


def _find_flat_directories(volumes: Sequence[Path], data_directory: Path) -> set[Path]:
    """Return the directories that may hold several patients' files, each named by an id."""
    return {
        directory
        for directory in {path.parent for path in volumes}
        if directory == data_directory or path_names.is_group_name(directory.name)
    } - {path.parent for path in volumes if not naming.has_digit(get_volume_stem(path))}


def _pair_label_files(
    image_stems: Collection[str], label_paths: Sequence[Path], nested_paths: Sequence[Path]
) -> dict[str, list[tuple[str, Path]]]:
    """Group structure names and files by image stem. A file without an image has its own key."""
    key_counts = Counter(map(naming.strip_role_affix, image_stems))
    stem_by_key = {
        key: stem for stem in image_stems if key_counts[key := naming.strip_role_affix(stem)] == 1
    } | {stem: stem for stem in image_stems}
    files_by_stem = defaultdict(list)
    for path in label_paths:
        name = naming.parse_structure_name(path, "")
        stem = stem_by_key.get(name) or stem_by_key.get(
            naming.strip_role_affix(get_volume_stem(path)), name
        )
        files_by_stem[stem].append((UNNAMED_STRUCTURE, path))
    for path in nested_paths:
        if (key := path.parent.name) in stem_by_key:
            files_by_stem[stem_by_key[key]].append((naming.parse_structure_name(path, key), path))
    return files_by_stem


def _is_patient_directory(directory: Path, image_stems: Collection[str]) -> bool:
    """Accept `pt_1/images/a` and `HN017/images/20200131`, but not `case_2024/images/pt_1`."""
    if path_names.is_patient_name(directory.name):
        return not any(map(path_names.is_patient_name, image_stems))
    return not path_names.is_group_name(directory.name) and all(
        map(path_names.is_date_name, image_stems)
    )


def build_paired_cases(dataset: PairedDataset, datastore_path: Path | None) -> Iterator[Case]:
    labels_by_stem = _read_datastore_labels(datastore_path) if datastore_path else {}
    images = {path: get_volume_stem(path) for path in dataset.images}
    stems = {*images.values(), *dataset.label_files}
    identities = (
        {stem: ScanIdentity(dataset.patient, stem) for stem in stems}
        if dataset.patient
        else identify_sibling_names(stems)
    )
    for image, stem in images.items():
        if naming.is_non_ct_name(stem):
            continue
        identity, modality = identities[stem], naming.infer_modality(image.parent.name, stem)
        label, label_files = identity.label or "scan", dataset.label_files.get(stem, ())
        try:
            header = read_volume_header(image)
            scan = (
                LabelMapScan(header, modality, label_files[0][1], labels_by_stem[stem])
                if len(label_files) == 1 and stem in labels_by_stem
                else VolumeScan(header, modality, label_files)
            )
            yield Case(identity.patient, label, modality, scan, identity.issues)
        except FedrtError as error:
            yield Case(identity.patient, label, modality, None, (DataIssue.from_error(error),))
    for stem in dataset.label_files.keys() - images.values():
        issue = DataIssue(
            f"{dataset.label_files[stem][0][1]} has no image.",
            "Add it under the same name.",
            is_fatal=True,
            code="missing-image",
        )
        yield Case(identities[stem].patient, identities[stem].label or "scan", "CT", None, (issue,))


def _read_datastore_labels(path: Path) -> dict[str, LabelDefinitions]:
    """Read the segment names that MONAI Label's clients submit with each final label."""
    validate_input_file(path, MAX_DATASET_JSON_BYTES, f"a {DATASTORE_FILE}")
    try:
        return {
            stem: LabelDefinitions({str(entry["name"]): [int(entry["idx"])] for entry in entries})
            for stem, item in json.loads(path.read_bytes())["objects"].items()
            if (
                entries := item.get("labels", {}).get("final", {}).get("info", {}).get("label_info")
            )
        }
    except ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, OSError:
        raise FedrtError(
            f"{path} is not a valid MONAI Label datastore.",
            code="invalid-json",
            hint="Restore it, or remove it to read each label file as one structure.",
        ) from None


_DCM2NIIX_CORRECTION_PATTERN = re.compile(r"(?:_(?:Tilt|Eq)(?:_\d)?)+$")
_IMAGETOOLS_SERIES_PATTERN = re.compile(r"(?:CT|RTSTRUCT|SEG)_(?:Series-?)?[\d.]{5,}")
_SYNTHRAD_ID_PATTERN = re.compile(r"[12](?:B|P|HN|TH|AB)[A-E]\d{3}")
_BIDS_PREFIX_PATTERN = re.compile(r"sub-[a-zA-Z0-9]+(?:_ses-[a-zA-Z0-9]+)?(?=_)")
_NON_CT_STEM_PATTERN = re.compile(r"PT|sub-.+_(?:T1w|T2w|PDw|T2starw|FLAIR|angio|bold|dwi)")


def select_relevant_volumes(volumes: Sequence[Path]) -> list[Path]:
    """Drop the volumes that a tool writes beside a scan, and that are neither image nor mask."""
    versions_by_scan = defaultdict(list)
    for path in volumes:
        stem = get_volume_stem(path)
        is_body_outline = stem == "mask" and _SYNTHRAD_ID_PATTERN.fullmatch(path.parent.name)
        is_pet_mask = path.parent.name == "RTSTRUCT_PT"
        if not (is_body_outline or is_pet_mask or _NON_CT_STEM_PATTERN.fullmatch(stem)):
            versions_by_scan[path.parent, get_uncorrected_stem(path)].append(path)
    # dcm2niix keeps the sheared or unevenly spaced original, and appends a suffix per correction.
    return [
        path
        for versions in versions_by_scan.values()
        for path in versions
        if _count_corrections(path) == max(map(_count_corrections, versions))
    ]


def get_uncorrected_stem(path: Path) -> str:
    """Return the file stem without dcm2niix's suffixes: `ct` for `ct_Tilt_1.nii.gz`."""
    return _DCM2NIIX_CORRECTION_PATTERN.sub("", get_volume_stem(path))


def _count_corrections(path: Path) -> int:
    match = _DCM2NIIX_CORRECTION_PATTERN.search(get_volume_stem(path))
    return len(re.findall("Tilt|Eq", match[0])) if match else 0


def strip_sample_number(name: str, subdirectory_names: Collection[str]) -> tuple[str, str]:
    """Split med-imagetools' `0003__HN-017` or `HN-017_0003` into patient id and sample number."""
    if any(map(_IMAGETOOLS_SERIES_PATTERN.fullmatch, subdirectory_names)) and (
        match := re.fullmatch(r"(?P<number>\d+)__(?P<patient>.+)", name)
        or re.fullmatch(r"(?P<patient>.*\d.*)_(?P<number>\d{4})", name)
    ):
        return match["patient"], match["number"]
    return name, ""


def find_roi_name(path: Path) -> str | None:
    """Return `Heart` for med-imagetools' `RTSTRUCT_88022310/ROI__[Heart].nii.gz`."""
    match = re.fullmatch(r".+?__\[(.+?)(?:::.*)?\]", get_volume_stem(path))
    return match[1] if match and naming.is_mask_directory_name(path.parent.name) else None


def find_bids_prefix(path: Path) -> str:
    """Return the subject and session at the start of a BIDS file name, or `""`."""
    match = _BIDS_PREFIX_PATTERN.match(path.name)
    return match[0] if match else ""


def locate_bids_derivatives(volumes: Sequence[Path], data_directory: Path) -> dict[Path, Path]:
    """Map each mask under `derivatives` to the directory of its session's only CT."""
    directories_by_prefix, masks = defaultdict(list), []
    for path in filter(find_bids_prefix, volumes):
        stem = get_volume_stem(path)
        if "derivatives" not in path.relative_to(data_directory).parts:
            if naming.is_ct_name(stem) and not naming.is_mask_name(stem):
                directories_by_prefix[find_bids_prefix(path)].append(path.parent)
        elif naming.is_mask_name(stem):
            masks.append(path)
    return {
        mask: directories[0]
        for mask in masks
        if len(directories := directories_by_prefix[find_bids_prefix(mask)]) == 1
    }
