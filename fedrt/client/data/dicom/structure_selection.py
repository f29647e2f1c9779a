"""Decide which of a scan's RTSTRUCT and SEG files supplies each structure."""

import filecmp
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedrt.client.data.case import DataIssue
from fedrt.client.data.dicom.config import DicomConfig, contains_any_phrase
from fedrt.client.data.dicom.headers import RTSTRUCT, SEG
from fedrt.client.data.dicom.parser import translate_read_errors
from fedrt.client.data.dicom.references import StructureSetFile
from fedrt.client.data.dicom.rtstruct_reader import compute_roi_fingerprints
from fedrt.client.data.dicom.seg_reader import compute_segment_fingerprints
from fedrt.client.data.dicom.series import ImageSeries
from fedrt.shared.config.settings import normalize_structure_name
from fedrt.shared.errors import FedrtError

# The structure sets that reference a series, each with its mismatch, if any.
StructureSetLinks = Mapping[StructureSetFile, DataIssue | None]
NamesByStructureSet = dict[StructureSetFile, list[str]]

_SELECTION_HINT = (
    'Keep one, or choose under [dicom] in site.toml: `structure_set = "newest"`, '
    '`structure_set = "approved"` or `structure_set_label = "part of its label"`.'
)


def select_structures(
    image_series: ImageSeries, links: StructureSetLinks, dicom_config: DicomConfig
) -> tuple[NamesByStructureSet, list[DataIssue]]:
    """Return the names to read from each file, the RTSTRUCTs first, and the issues."""
    names_by_set: NamesByStructureSet = {}
    issues: list[DataIssue] = []
    for kind in (RTSTRUCT, SEG):
        candidates = _remove_copies(
            [candidate for candidate in links if candidate.series.kind == kind]
        )
        selected_sets = _apply_settings(candidates, dicom_config)
        if excluded_sets := [
            candidate for candidate in candidates if candidate not in selected_sets
        ]:
            labels = ", ".join(map(str, excluded_sets))
            message = f"The [dicom] settings exclude the structure set {labels}."
            hint = "If that is wrong, change them in site.toml."
            issues.append(DataIssue(message, hint, code="excluded-structure-set"))
        try:
            if mismatch := next(filter(None, map(links.get, selected_sets)), None):
                if len(selected_sets) > 1:
                    raise _build_ambiguity_error(selected_sets, mismatch.message)
                raise mismatch.to_error()
            names_by_set |= _assign_names(selected_sets, image_series)
        except FedrtError as error:
            # An unusable SEG does not invalidate an RTSTRUCT.
            issues.append(replace(DataIssue.from_error(error), is_fatal=not names_by_set))
    if any(structure_set.is_prediction for structure_set in names_by_set):
        message = "The structures are predictions written by `fedrt predict`."
        hint = "Have them reviewed before training or scoring on them."
        issues.append(DataIssue(message, hint, code="predicted-structures"))
    return names_by_set, issues


def _remove_copies(structure_sets: Sequence[StructureSetFile]) -> list[StructureSetFile]:
    unique_sets: list[StructureSetFile] = []
    for candidate in structure_sets:
        if not any(
            previous.instance_uid_hash == candidate.instance_uid_hash
            and filecmp.cmp(previous.path, candidate.path, False)
            for previous in unique_sets
        ):
            unique_sets.append(candidate)
    return unique_sets


def _apply_settings(
    candidates: list[StructureSetFile], dicom_config: DicomConfig
) -> list[StructureSetFile]:
    if phrases := dicom_config.structure_set_label:
        candidates = [
            candidate for candidate in candidates if contains_any_phrase(str(candidate), phrases)
        ]
    if dicom_config.structure_set == "approved":
        return [candidate for candidate in candidates if candidate.content.is_approved]
    if dicom_config.structure_set == "newest" and all(
        candidate.content.timestamp for candidate in candidates
    ):
        candidates = [
            candidate for candidate in candidates if not candidate.is_prediction
        ] or candidates
        newest = max((candidate.content.timestamp for candidate in candidates), default="")
        return [candidate for candidate in candidates if candidate.content.timestamp == newest]
    return candidates


def _assign_names(
    structure_sets: Sequence[StructureSetFile], image_series: ImageSeries
) -> NamesByStructureSet:
    """Assign each name to one of `structure_sets`. Raise if they differ in a shared structure."""
    names_by_set = {
        structure_set: structure_set.list_roi_names(image_series)
        for structure_set in structure_sets
    }
    if len(structure_sets) < 2:
        return names_by_set
    if any(structure_set.is_prediction for structure_set in structure_sets):
        raise _build_ambiguity_error(structure_sets, "Predictions are never combined with others.")
    set_counts = Counter(
        key for names in names_by_set.values() for key in set(map(normalize_structure_name, names))
    )
    source_by_key: dict[str, tuple[StructureSetFile, frozenset[int]]] = {}
    for structure_set, names in names_by_set.items():
        shared_names = [name for name in names if set_counts[normalize_structure_name(name)] > 1]
        for name, fingerprint in _compute_fingerprints(structure_set, shared_names).items():
            key = normalize_structure_name(name)
            source, source_fingerprint = source_by_key.setdefault(key, (structure_set, fingerprint))
            if fingerprint and not source_fingerprint:
                source_by_key[key] = structure_set, fingerprint
            elif fingerprint and fingerprint != source_fingerprint and source is not structure_set:
                raise _build_ambiguity_error(structure_sets, f"They differ in {name}.")
    return {
        structure_set: [
            name
            for name in names
            if (key := normalize_structure_name(name)) not in source_by_key
            or source_by_key[key][0] is structure_set
        ]
        for structure_set, names in names_by_set.items()
    }


def _compute_fingerprints(
    structure_set: StructureSetFile, names: Sequence[str]
) -> dict[str, frozenset[int]]:
    """Return a fingerprint for each of `names`, which is empty if it has no volume."""
    is_seg = structure_set.series.kind == SEG
    compute = compute_segment_fingerprints if is_seg else compute_roi_fingerprints
    with translate_read_errors(structure_set.path):
        return compute(structure_set.path, names) if names else {}


def _build_ambiguity_error(structure_sets: Sequence[StructureSetFile], cause: str) -> FedrtError:
    labels = ", ".join(map(str, structure_sets))
    return FedrtError(
        f"{len(structure_sets)} structure sets belong to this scan: {labels}. {cause}",
        code="ambiguous-structure-set",
        hint=_SELECTION_HINT,
    )
