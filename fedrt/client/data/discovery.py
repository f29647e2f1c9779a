"""Find the cases in a directory of any supported format and layout."""

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedrt.client.data.archives import ArchiveExtractor, is_extracted
from fedrt.client.data.case import MAX_STRUCTURES_PER_SCAN, Case, DataIssue
from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.listing import (
    MAX_FILES,
    build_too_many_files_error,
    is_archive,
    iter_files,
    resolve_existing_path,
)
from fedrt.client.data.structure_names import Aliases, match_structure_names
from fedrt.client.data.volumes.header import get_volume_stem, get_volume_suffix
from fedrt.client.data.volumes.naming import is_image_name
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import escape_surrogates

_UNSUPPORTED_SUFFIX_HINTS = {
    **dict.fromkeys((".7z", ".rar", ".tar", ".tgz", ".gz"), "Extract any scans in it."),
    **dict.fromkeys((".mhd", ".nhdr", ".hdr"), "Save it as one file: .nii.gz, .nrrd or .mha."),
}
_SUPPORTED_LAYOUTS_HELP = """The supported layouts are:
  a DICOM export, in any arrangement
  a directory per patient, with ct.nii.gz and a mask per structure (or .nii, .nrrd, .mha)
  an nnU-Net or Decathlon directory, with dataset.json, imagesTr and labelsTr
  a MONAI Label datastore, or med-imagetools' or SynthRAD's directories
  zip archives of any of these
  for prediction, one image or a directory of images"""


def find_cases(
    data_path: Path,
    *,
    aliases: Aliases | None = None,
    dicom_config: DicomConfig | None = None,
    patient_pattern: str | None = None,
    structures: Sequence[str] | None = None,
    cache_directory: Path | None = None,
) -> list[Case]:
    """Find every scan under `data_path`, usable or not, sorted by patient and label.

    Only headers are read. `structures` are those of a study; if the sequence is empty, contour
    issues are ignored.
    """
    data_path = resolve_existing_path(data_path)
    files, cases = _list_data_files(data_path)
    extractor = ArchiveExtractor()
    try:
        files, archive_cases = _expand_archives(files, data_path, extractor)
        root_path = _get_root_path(data_path, files)
        cases += archive_cases + _read_cases(
            files, root_path, dicom_config, patient_pattern, cache_directory
        )
    finally:
        extractor.delete_extracted_files()
    if not cases:
        raise FedrtError(
            f"Found no CT or CBCT scan in {data_path}.",
            code="no-scans",
            hint=_SUPPORTED_LAYOUTS_HELP,
        )
    if structures is not None and not structures:
        cases = [
            replace(case, issues=tuple(issue for issue in case.issues if issue.scope != "contours"))
            for case in cases
        ]
    cases = _flag_name_collisions(
        [_enforce_structure_limit(_sanitize_case_names(case)) for case in cases]
    )
    cases = [match_structure_names(case, structures or (), aliases or {}) for case in cases]
    return sorted(cases, key=lambda case: (case.patient, case.label))


def _get_root_path(data_path: Path, files: Sequence[Path]) -> Path:
    """Return the path that contains `files`: `export` for the members of `export.zip`."""
    if not (is_archive(data_path) and data_path.is_file()):
        return data_path
    is_single_file = len(files) == 1 and files[0].parent == data_path.parent
    return files[0] if is_single_file else data_path.with_suffix("")


def _read_cases(
    files: list[Path],
    data_path: Path,
    dicom_config: DicomConfig | None,
    patient_pattern: str | None,
    cache_directory: Path | None,
) -> list[Case]:
    cases: list[Case] = []
    # Each reader is imported only if it has files to read, since its libraries load slowly.
    if non_volume_files := [path for path in files if not get_volume_suffix(path)]:
        from fedrt.client.data.dicom.discovery import find_dicom_cases

        data_directory = data_path.parent if files == [data_path] else data_path
        cases += find_dicom_cases(
            non_volume_files,
            data_directory=data_directory,
            dicom_config=dicom_config or DicomConfig(),
            cache_directory=cache_directory,
        )
        if cases and (volumes := [path for path in files if get_volume_suffix(path)]):
            from fedrt.client.data.dicom.volume_masks import attach_volume_masks

            cases, mask_paths = attach_volume_masks(cases, volumes)
            files = [path for path in files if path not in mask_paths]
    elif cache_directory:  # the index of DICOM headers may name patients that were removed
        shutil.rmtree(cache_directory / "headers", ignore_errors=True)
    if len(non_volume_files) < len(files):
        from fedrt.client.data.volumes.discovery import find_volume_cases

        dicom_directories = _get_scan_directories(cases)
        dicom_directories = dicom_directories.union(
            *(directory.parents for directory in dicom_directories)
        )
        cases += find_volume_cases(
            files, data_path, dicom_directories=dicom_directories, patient_pattern=patient_pattern
        )
    cases += _find_unsupported_file_cases(non_volume_files, data_path, _get_scan_directories(cases))
    return cases


def _expand_archives(
    files: list[Path], data_path: Path, extractor: ArchiveExtractor
) -> tuple[list[Path], list[Case]]:
    """Replace each archive by its members, and return an unusable case per rejected archive."""
    if not (archives := list(filter(is_archive, files))):
        return files, []
    if archives == [data_path]:
        return sorted(extractor.list_members(data_path)), []
    existing_files = set(files)
    image_directories = {
        path.parent
        for path in files
        if get_volume_suffix(path) and is_image_name(get_volume_stem(path), path.parent.name)
    }
    expanded_files, cases = existing_files.difference(archives), []
    for archive in archives:
        is_beside_image = archive.parent in image_directories
        try:
            members = extractor.list_members(archive)
        except FedrtError as error:
            if not (is_beside_image or archive.with_suffix("").is_dir()):
                patient = (*archive.relative_to(data_path).parts[:-1], archive.stem)[0]
                cases.append(
                    Case(patient, archive.name, "CT", None, (DataIssue.from_error(error),))
                )
            continue
        is_converted = is_beside_image and not any(map(get_volume_suffix, members))
        if not (is_converted or is_extracted(archive, members, existing_files)):
            expanded_files.update(members)
        if len(expanded_files) > MAX_FILES:
            raise build_too_many_files_error(data_path)
    return sorted(expanded_files), cases


def _get_scan_directories(cases: Sequence[Case]) -> set[Path]:
    return {case.scan.files[0].parent for case in cases if case.scan}


def _sanitize_case_names(case: Case) -> Case:
    return replace(
        case, patient=escape_surrogates(case.patient), label=escape_surrogates(case.label)
    )


def _enforce_structure_limit(case: Case) -> Case:
    if not case.scan or len(case.scan.structures) <= MAX_STRUCTURES_PER_SCAN:
        return case
    issue = DataIssue(
        f"The scan has over {MAX_STRUCTURES_PER_SCAN:,} structures.",
        "Export fewer structures.",
        is_fatal=True,
        code="too-many-structures",
    )
    return replace(case, scan=None, issues=(issue,))


def _flag_name_collisions(cases: Sequence[Case]) -> list[Case]:
    """Flag scans with the same patient and label, which are the key of caches and outputs."""
    counts = Counter((case.patient, case.label) for case in cases if case.scan)
    return [
        replace(case, issues=(*case.issues, _build_name_collision_issue(case.scan.files[0])))
        if case.scan and counts[case.patient, case.label] > 1
        else case
        for case in cases
    ]


def _build_name_collision_issue(image_path: Path) -> DataIssue:
    return DataIssue(
        f"{image_path} has the same name as another scan of this patient.",
        "Rename or remove one of them.",
        is_fatal=True,
        code="duplicate-scan-name",
    )


def _list_data_files(data_path: Path) -> tuple[list[Path], list[Case]]:
    """Return the files under `data_path`, and an unusable case per unreadable directory."""
    unreadable_cases: list[Case] = []

    def record_error(directory: Path, error: OSError) -> None:
        issue = DataIssue(
            f"{error.filename} cannot be read: {error.strerror}.",
            "Check its permissions.",
            is_fatal=True,
            code="unreadable-file",
        )
        unreadable_cases.append(Case(directory.name, "unreadable directory", "CT", None, (issue,)))

    return list(map(Path, iter_files(data_path, record_error))), unreadable_cases


def _find_unsupported_file_cases(
    files: Sequence[Path], data_path: Path, scan_directories: set[Path]
) -> Iterable[Case]:
    """Return an unusable case per patient whose scan may be in an unsupported file type."""
    cases: dict[str, Case] = {}
    for path in files:
        if hint := _UNSUPPORTED_SUFFIX_HINTS.get(path.suffix.lower()):
            stem = path.name.partition(".")[0]
            if path.parent in scan_directories or path.with_name(stem).is_dir():
                continue  # already converted or extracted
            patient = (*path.relative_to(data_path).parts[:-1], stem)[0]
            issue = DataIssue(
                f"{path} has an unsupported file type.",
                hint,
                is_fatal=True,
                code="unsupported-format",
            )
            cases.setdefault(patient, Case(patient, path.name, "CT", None, (issue,)))
    return cases.values()
