"""The scans that a study uses at a site, with digests that detect later changes."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator

from fedrt.client.data.case import AIR_HU, MIN_HU, Case
from fedrt.client.data.laterality import iter_laterality_issues
from fedrt.client.data.resampling import compute_patient_axis_order
from fedrt.client.data.signature import compute_signature, group_linked_items
from fedrt.shared.config.plan import GeometrySummary
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import PRIVATE_FILE_MODE, escape_surrogates, write_csv
from fedrt.shared.records import AddedKey, Record, VersionedRecord, compute_digest, serialize_as
from fedrt.shared.schema.summaries import MIN_PATIENTS_FOR_QUARTILES

MAX_LISTED_SCANS = 5  # in a message about excluded or changed scans


class CohortScan(Record):
    """A case that has been read completely and hashed."""

    patient: str
    label: str
    # Of the files' sizes and modification times. While it is unchanged, they are not read again.
    file_fingerprint: Annotated[str, serialize_as("stamp")]
    image_digest: Annotated[str, serialize_as("image")]  # of the voxels
    content_digest: Annotated[str, serialize_as("content")]  # of the voxels, grid and contours
    structures: tuple[str, ...]  # contoured in the scan
    modality: str
    position: str
    signature: Annotated[str | None, AddedKey(legacy_value=None)] = None  # of the keypoints

    @classmethod
    def from_case(cls, case: Case, cached_scan: CohortScan | None = None) -> CohortScan:
        assert case.scan
        files = [
            (file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in case.scan.files
        ]
        fingerprint = compute_digest(
            files, dict(case.structure_name_map), case.modality, case.position
        )
        if cached_scan and cached_scan.file_fingerprint == fingerprint:
            return cached_scan
        grid, masks = case.scan.grid, case.read_study_masks()
        if case.structure_name_map and not masks:
            raise FedrtError(
                "Its contours of the study's structures are empty.",
                code="empty-mask",
                hint="Export them again.",
            )
        hu = case.scan.read_hu()
        if laterality_errors := [
            str(issue)
            for issue in iter_laterality_issues(hu, masks, grid, case.modality)
            if issue.is_fatal
        ]:
            raise FedrtError(" ".join(laterality_errors), code="wrong-side")
        image_digest = _hash_array(hu)
        contours = {
            name: (mask.offset, mask.voxels.shape, _hash_array(mask.voxels))
            for name, mask in masks.items()
        }
        reference = case.scan.read_reference() if case.modality == "CBCT" else None
        geometry = grid.origin_mm.tolist(), grid.axis_vectors_mm.tolist()
        registrations = [
            _hash_array(np.fromfile(path, np.uint8)) for path in case.scan.registrations
        ]

        def compute_content_digest(image_digest: str, hash_hu: Callable[[np.ndarray], str]) -> str:
            reference_digest = None if reference is None else hash_hu(reference)
            return compute_digest(
                image_digest,
                geometry,
                case.modality,
                contours,
                reference_digest,
                *sorted(registrations),
            )

        content_digest = compute_content_digest(image_digest, _hash_array)
        if cached_scan and cached_scan.content_digest != content_digest:
            legacy_digest = compute_content_digest(_hash_legacy_hu(hu), _hash_legacy_hu)
            if legacy_digest == cached_scan.content_digest:
                return cached_scan
        return cls(
            patient=case.patient,
            label=case.label,
            file_fingerprint=fingerprint,
            image_digest=image_digest,
            content_digest=content_digest,
            structures=tuple(masks),
            modality=case.modality,
            position=case.position,
            signature=compute_signature(hu, grid),
        )


class ExcludedScan(Record):
    patient: str
    label: str
    reason: Annotated[str, BeforeValidator(escape_surrogates)]

    def __str__(self) -> str:
        return f"{format_scan_name(self.patient, self.label)}: {self.reason}"


def write_excluded_scans(output_directory: Path, excluded_scans: Sequence[ExcludedScan]) -> Path:
    rows = [(scan.patient, scan.label, scan.reason) for scan in excluded_scans]
    path = output_directory / "left_out.csv"
    write_csv(path, ("patient", "scan", "reason"), rows, mode=PRIVATE_FILE_MODE)
    return path


class Cohort(VersionedRecord):
    # Folds partition these patients, who are selected by headers alone. If one later proves
    # unreadable, no other patient changes fold.
    split_patient_ids: Annotated[tuple[str, ...], serialize_as("dealt")]
    scans: Annotated[tuple[CohortScan, ...], serialize_as("members")]
    excluded_scans: Annotated[tuple[ExcludedScan, ...], serialize_as("left_out")]
    # Patient ids whose images show another patient, who stands for both in folds and scores.
    patient_aliases: Annotated[dict[str, str], AddedKey(legacy_value={})] = {}  # noqa: RUF012
    # Excluded, because another site of a simulation uses their patients.
    scans_of_other_sites: Annotated[tuple[CohortScan, ...], AddedKey(legacy_value=[])] = ()

    @classmethod
    def from_cases(
        cls,
        cases: Sequence[Case],
        previous_cohort: Cohort | None = None,
        check_interrupt: Callable[[], None] = lambda: None,
    ) -> Self:
        """Read `cases`. Only identical images give aliases here: see `link_patients`."""
        cached_scans = (
            {(scan.patient, scan.label): scan for scan in previous_cohort.all_scans}
            if previous_cohort
            else {}
        )
        scans_by_digest: dict[str, CohortScan] = {}
        excluded_scans, links = [], []
        for case in cases:
            check_interrupt()
            try:
                if not case.is_usable:
                    message = " ".join(str(issue) for issue in case.issues if issue.is_fatal)
                    raise FedrtError(message, code="unusable-scan")
                scan = CohortScan.from_case(case, cached_scans.get((case.patient, case.label)))
                if duplicate := scans_by_digest.get(scan.image_digest):
                    links.append((scan.patient, duplicate.patient))
                    raise FedrtError(
                        "It is the same image as "
                        f"{format_scan_name(duplicate.patient, duplicate.label)}, "
                        "and would be both trained and tested on.",
                        code="duplicate-image",
                        hint="Remove one.",
                    )
                scans_by_digest[scan.image_digest] = scan
            except FedrtError as error:
                excluded_scans.append(
                    ExcludedScan(patient=case.patient, label=case.label, reason=str(error))
                )
        split_patient_ids = sorted({case.patient for case in cases if case.is_usable})
        groups = group_linked_items(
            [*(scan.patient for scan in scans_by_digest.values()), *split_patient_ids], links
        )
        return cls(
            split_patient_ids=tuple(split_patient_ids),
            scans=tuple(scans_by_digest.values()),
            excluded_scans=tuple(excluded_scans),
            patient_aliases={alias: first for alias, first in groups.items() if alias != first},
        )

    @property
    def all_scans(self) -> tuple[CohortScan, ...]:
        return self.scans + self.scans_of_other_sites

    @property
    def is_legacy(self) -> bool:
        """Whether fedrt 0.2.0 read this cohort."""
        return any(scan.signature is None for scan in self.scans)

    def resolve_patient(self, patient_id: str) -> str:
        return self.patient_aliases.get(patient_id, patient_id)

    def count_patients(self, patient_ids: Iterable[str] | None = None) -> int:
        """Count the distinct persons with a scan, optionally only among `patient_ids`."""
        scanned_ids = {scan.patient for scan in self.scans}
        if patient_ids is not None:
            scanned_ids.intersection_update(patient_ids)
        return len(set(map(self.resolve_patient, scanned_ids)))

    @property
    def scans_by_patient(self) -> dict[str, list[CohortScan]]:
        scans: dict[str, list[CohortScan]] = {}
        for scan in self.scans:
            scans.setdefault(scan.patient, []).append(scan)
        return scans

    def has_structure(self, structure: str) -> bool:
        return any(structure in scan.structures for scan in self.scans)


def compute_typical_geometry(
    cases: Sequence[Case], resolve_patient: Callable[[str], str] = lambda patient_id: patient_id
) -> GeometrySummary:
    """Return rounded medians over patients, or means if too few to release a median."""
    geometry_by_patient, modalities = {}, set()
    for case in cases:
        if case.is_usable and case.scan:
            modalities.add(case.modality)
            grid = case.scan.grid
            spacing_mm = np.array(grid.spacing_mm)
            axis_order = compute_patient_axis_order(grid)
            geometry_by_patient[resolve_patient(case.patient)] = (
                spacing_mm[axis_order],
                (spacing_mm * grid.shape)[axis_order],
            )
    geometries_mm = np.array(list(geometry_by_patient.values()))
    if len(geometry_by_patient) >= MIN_PATIENTS_FOR_QUARTILES:
        spacing_mm, extent_mm = np.median(geometries_mm, axis=0)
    else:
        spacing_mm, extent_mm = np.mean(geometries_mm, axis=0)
    return GeometrySummary(
        spacing_mm=np.clip(spacing_mm.round(1), 0.1, 50).tolist(),
        extent_mm=np.clip((extent_mm / 20).round() * 20, 20, 10_000).tolist(),
        modalities=tuple(sorted(modalities)),
    )


def compute_image_digests(hu: np.ndarray) -> tuple[str, str]:
    """Return the values that `image_digest` may have in a frozen cohort."""
    return _hash_array(hu), _hash_legacy_hu(hu)


def _hash_array(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def _hash_legacy_hu(hu: np.ndarray) -> str:
    """Hash `hu` as in a cohort frozen by 0.2.0, which read a volume's values below -1024 as air."""
    return _hash_array(np.where(hu < MIN_HU, np.int16(AIR_HU), hu))


def format_scan_name(patient: str, label: str) -> str:
    return f"patient {patient} ({label})" if label else f"patient {patient}"
