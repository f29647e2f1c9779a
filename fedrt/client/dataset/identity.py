"""Patient identity from image content: the patient ids under which one person's scans appear."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedrt import __version__
from fedrt.client.data.case import Case
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.signature import compute_signature, find_matching_pairs, group_linked_items
from fedrt.client.dataset.cohort import Cohort, ExcludedScan, compute_image_digests
from fedrt.client.dataset.enrollment import EnrollmentRecord
from fedrt.client.dataset.preprocessing import compute_cache_key

type PatientKey = tuple[int, str]  # the index of a cohort, and a patient id in it


def group_patients(cohorts: Sequence[Cohort]) -> dict[PatientKey, PatientKey]:
    """Map each patient to the first one that is the same person, by digest or by signature."""
    scans = [scan for cohort in cohorts for scan in cohort.all_scans]
    keys = [
        (index, scan.patient) for index, cohort in enumerate(cohorts) for scan in cohort.all_scans
    ]
    alias_links = [
        ((index, alias), (index, patient))
        for index, cohort in enumerate(cohorts)
        for alias, patient in cohort.patient_aliases.items()
    ]

    def iter_links() -> Iterator[tuple[PatientKey, PatientKey]]:
        yield from alias_links
        keys_by_digest: dict[str, PatientKey] = {}
        for key, scan in zip(keys, scans, strict=True):
            yield key, keys_by_digest.setdefault(scan.image_digest, key)
        for first, second in find_matching_pairs([scan.signature or "" for scan in scans]):
            yield keys[first], keys[second]

    return group_linked_items([*keys, *(alias for alias, _ in alias_links)], iter_links())


def link_patients(cohort: Cohort) -> Cohort:
    """Return `cohort` with an alias for each patient id that shows an earlier patient."""
    return link_patients_across_sites({"": cohort})[""]


def link_patients_across_sites(cohorts_by_site: Mapping[str, Cohort]) -> dict[str, Cohort]:
    """Link patients within each site, and keep a patient of several sites only at the first.

    A common fold would not suffice: `third-party` trains on all folds of the other sites.
    """
    site_names = list(cohorts_by_site)
    aliases: list[dict[str, str]] = [{} for _ in site_names]
    reasons: list[dict[str, str]] = [{} for _ in site_names]
    groups = group_patients(list(cohorts_by_site.values()))
    for (index, patient), (first_index, first_patient) in groups.items():
        if index != first_index:
            reasons[index][patient] = (
                f"The images show patient {first_patient} of site {site_names[first_index]}, "
                "so only that site uses this patient."
            )
        elif patient != first_patient:
            aliases[index][patient] = first_patient
    return {
        name: _exclude_patients(cohort, reasons[index]).model_copy(
            update={"patient_aliases": aliases[index]}
        )
        for index, (name, cohort) in enumerate(cohorts_by_site.items())
    }


def _exclude_patients(cohort: Cohort, reasons_by_patient: Mapping[str, str]) -> Cohort:
    removed_scans = tuple(scan for scan in cohort.scans if scan.patient in reasons_by_patient)
    excluded_scans = tuple(
        ExcludedScan(
            patient=scan.patient, label=scan.label, reason=reasons_by_patient[scan.patient]
        )
        for scan in removed_scans
    )
    return cohort.model_copy(
        update={
            "split_patient_ids": tuple(
                patient for patient in cohort.split_patient_ids if patient not in reasons_by_patient
            ),
            "scans": tuple(scan for scan in cohort.scans if scan.patient not in reasons_by_patient),
            "scans_of_other_sites": removed_scans,
            "excluded_scans": cohort.excluded_scans + excluded_scans,
        }
    )


_CACHE_VERSIONS = (__version__, "0.2.0", "0.1.0")  # resuming a run rebuilds its cache


def recover_signatures(record: EnrollmentRecord, cache_directory: Path) -> Cohort:
    """Return the cohort of `record`, with a signature for each scan that is still cached."""
    cohort, study, plan = record.cohort, record.manifest.study, record.plan
    if not (cohort.is_legacy and plan):
        return cohort
    scans_by_patient, scans = cohort.scans_by_patient, []
    for scan in cohort.scans:
        keys = (
            compute_cache_key(scan, scans_by_patient[scan.patient], study, plan, version)
            for version in _CACHE_VERSIONS
        )
        signatures = (
            _compute_cached_signature(cache_directory / key, plan.spacing_mm) for key in keys
        )
        scans.append(scan.model_copy(update={"signature": next(filter(None, signatures), None)}))
    return cohort.model_copy(update={"scans": tuple(scans)})


def restore_legacy_digests(
    cohort: Cohort, cases: Sequence[Case], records: Sequence[EnrollmentRecord]
) -> Cohort:
    """Give each scan the digest under which `records` have its image without a signature."""
    legacy_digests = {
        scan.image_digest
        for record in records
        for scan in record.cohort.scans
        if scan.signature is None
    }
    sources = {(case.patient, case.label): case.scan for case in cases}
    scans = []
    for scan in cohort.scans:
        digest = scan.image_digest
        if legacy_digests and digest not in legacy_digests:
            source = sources[scan.patient, scan.label]
            assert source
            digests = compute_image_digests(source.read_hu())
            digest = next(filter(legacy_digests.__contains__, digests), digest)
        scans.append(scan.model_copy(update={"image_digest": digest}))
    return cohort.model_copy(update={"scans": tuple(scans)})


def _compute_cached_signature(entry_directory: Path, spacing_mm: tuple[float, ...]) -> str | None:
    if (path := entry_directory / "index.npz").exists():  # segmentation
        with np.load(path) as index:
            shape = tuple(index["shapes"][0].tolist())
        hu = np.memmap(entry_directory / "voxels", np.int16, "r", shape=shape)
        return compute_signature(np.asarray(hu), VoxelGrid.from_spacing(shape, spacing_mm))
    if (path := entry_directory / "pair.npz").exists():  # a CBCT with a reference
        with np.load(path) as pair:
            hu = pair["hu"]
            return compute_signature(hu, VoxelGrid(hu.shape, pair["origin_mm"], pair["steps_mm"]))
    return None
