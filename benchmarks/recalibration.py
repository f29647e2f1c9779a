"""A `cbct-to-ct` simulation beside the best straight line from a CBCT's values to HU.

    python benchmarks/recalibration.py RUN

The lines are favored: they may be clipped at air, and are fitted to the very scans that they are
scored on.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.optimize import minimize

from fedrt.client.dataset.enrollment import ENROLLMENT_RECORD_FILE, EnrollmentRecord
from fedrt.client.dataset.preprocessing import preprocess_cohort
from fedrt.client.device import Device
from fedrt.client.tasks import create_task
from fedrt.client.tasks.cbct_to_ct.metrics import compute_covered_slice_mask

SAMPLE_COUNT = 20_000  # voxels of each scan, for the fit; the score takes all


def extract_scored_voxels(pair):
    """Return the CBCT values, the reference values, and the voxel count of the scored slices."""
    is_covered_slice = compute_covered_slice_mask(pair.cbct, pair.coverage_mask)
    valid_mask = pair.cbct.fov_mask & pair.coverage_mask
    np.moveaxis(valid_mask, pair.cbct.grid.axial_axis, 0)[~is_covered_slice] = False
    return (
        pair.cbct.hu[valid_mask],
        pair.reference[valid_mask],
        is_covered_slice.mean() * valid_mask.size,
    )


def compute_mae(line, scan):
    cbct, reference, voxel_count = scan
    water_hu, air_hu, floor_hu = line
    fitted = np.maximum(water_hu + cbct * ((water_hu - air_hu) / 1000), floor_hu)
    return np.abs(fitted - reference).sum() / voxel_count


def fit_line(scans):
    """Return the HU that CBCT values 0 and -1000 map to, and the lower clipping bound."""
    rng, samples = np.random.default_rng(0), []
    for cbct, reference, voxel_count in scans:
        indices = rng.integers(len(cbct), size=SAMPLE_COUNT)
        samples.append((cbct[indices], reference[indices], voxel_count * SAMPLE_COUNT / len(cbct)))
    starts = [[0, -1100, -1000], [300, -1100, -1000], [0, -1300, -1000], [0, -1100, -1024]]
    return minimize(
        lambda line: fmean(compute_mae(line, sample) for sample in samples),
        starts[0],
        method="Nelder-Mead",
        options={"initial_simplex": starts, "xatol": 0.1, "fatol": 0.001},
    ).x


def compute_site_maes(directory):
    enrollment = EnrollmentRecord.load(directory / ENROLLMENT_RECORD_FILE)
    task = create_task(enrollment.manifest.study, enrollment.plan, Device.from_name("cpu"))
    entries, _ = preprocess_cohort(task, enrollment.cohort, directory / "cache", list)
    patients = [
        [
            extract_scored_voxels(entry.preprocessed_case.load_reference_pair())
            for entry in scans
            if entry.preprocessed_case.slice_index.has_reference
        ]
        for scans in entries.values()
    ]
    patients = [scans for scans in patients if scans]
    line = fit_line([scan for scans in patients for scan in scans])
    values = defaultdict(list)
    with (directory / "cases.csv").open() as file:
        for row in csv.DictReader(file):
            if row["metric"] == "mae":
                values[row["strategy"]].append(float(row["value"]))
    for scans in patients:
        values["one line for the site"].append(fmean(compute_mae(line, scan) for scan in scans))
        values["one line for each scan"].append(
            fmean(compute_mae(fit_line([scan]), scan) for scan in scans)
        )
    return values


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob(f"sites/*/{ENROLLMENT_RECORD_FILE}")):
        print(f"{path.parent.name}: mean whole-slice MAE in HU")
        for name, maes in sorted(
            compute_site_maes(path.parent).items(), key=lambda row: fmean(row[1])
        ):
            print(f"  {name:24}{fmean(maes):7.1f}  ({len(maes)} patients)")
