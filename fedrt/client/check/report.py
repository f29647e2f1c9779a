"""The results of a data check."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from fedrt.client.data.case import DataIssue, Modality
from fedrt.shared.records import Record, VersionedRecord, serialize_as

ScanVerdict = Literal["usable", "review", "unusable"]


class StructureMeasurement(Record):
    name_in_file: str
    volume_cm3: float
    note: str = ""  # the cause, if the volume is 0


class ScanInspection(VersionedRecord):
    """The measurements and issues of one scan, cached until its files change."""

    structures: dict[str, StructureMeasurement] = {}  # noqa: RUF012  (pydantic copies it)
    issues: Annotated[tuple[DataIssue, ...], serialize_as("problems")] = ()
    has_reference: bool = False  # a site-supplied deformed CT
    fingerprint: str = ""  # of the image; empty if it is blank or unreadable
    signature: str = ""  # of the keypoints
    overlay_path: Annotated[str, serialize_as("picture")] = ""  # relative to the page


@dataclass
class CaseReport:
    patient: str
    label: str
    modality: Modality
    geometry: str
    issues: list[DataIssue]
    inspection: ScanInspection
    outliers: set[str] = field(default_factory=set)
    reference: str = ""  # what a `cbct-to-ct` study will score this CBCT against

    @property
    def is_usable(self) -> bool:
        return not any(issue.is_fatal for issue in self.issues)

    @property
    def verdict(self) -> ScanVerdict:
        return "unusable" if not self.is_usable else "review" if self.issues else "usable"

    @property
    def volumes_cm3(self) -> dict[str, float]:
        """The volumes of the contoured structures."""
        return {
            name: measurement.volume_cm3
            for name, measurement in self.inspection.structures.items()
            if measurement.volume_cm3
        }


@dataclass
class CheckReport:
    data_path: Path
    page_path: Path
    cases: list[CaseReport]
    issues: list[DataIssue]  # of the site as a whole
    required_structures: tuple[str, ...]  # empty without a study, and for synthesis
    proposed_aliases: dict[str, list[str]]
    aliases_toml: str
    duplicates: list[list[CaseReport]]
    unused_files: dict[str, int]  # file count by type
    export_directory: Path | None

    @property
    def summary(self) -> str:
        usable_cases = [case for case in self.cases if case.is_usable]
        patient_counts = [
            len({case.patient for case in cases}) for cases in (usable_cases, self.cases)
        ]
        return (
            f"Usable: {len(usable_cases)} of {len(self.cases)} scans, "
            f"from {patient_counts[0]} of {patient_counts[1]} patients."
        )

    @property
    def coverage(self) -> dict[str, list[float]]:
        """Volumes by structure in the usable scans; without a study, the most frequent first."""
        volumes_cm3: dict[str, list[float]] = {name: [] for name in self.required_structures}
        for case in self.cases:
            for name, volume_cm3 in case.volumes_cm3.items():
                volumes_cm3.setdefault(name, []).extend([volume_cm3] * case.is_usable)
        if self.required_structures:
            return volumes_cm3
        return dict(sorted(volumes_cm3.items(), key=lambda item: -len(item[1])))

    def to_json_dict(self) -> dict[str, Any]:
        cases = [
            {
                "patient": case.patient,
                "label": case.label,
                "modality": case.modality,
                "usable": case.is_usable,
                "problems": [str(issue) for issue in case.issues],
                "structures": case.inspection.model_dump()["structures"],
                "reference": case.reference or None,
            }
            for case in self.cases
        ]
        return {
            "cases": cases,
            "problems": [str(issue) for issue in self.issues],
            "proposed_aliases": self.proposed_aliases,
            "unused_files": self.unused_files,
            "page": str(self.page_path),
        }


def format_volume_cm3(volume_cm3: float) -> str:
    return f"{volume_cm3:.0f}" if volume_cm3 >= 99.95 else f"{volume_cm3:.3g}"
