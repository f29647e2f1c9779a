"""Count how often the registration checks accept the true CT, and another patient's CT.

Run with: python benchmarks/wrong_patient.py DATA [--patients COUNT]

DATA is a CT cohort of one body region. Each patient's simulated CBCT is paired with that patient's
CT and with the previous patient's. The deformed CT is then checked again as a supplied reference.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from registration_pairs import simulate_treatment_cbct

from fedrt.client.data.discovery import find_cases
from fedrt.client.tasks.cbct_to_ct.registration.pipeline import (
    build_reference_from_deformed_ct,
    register_ct_to_cbct,
    validate_reference,
)
from fedrt.shared.errors import FedrtError

MEASURES = ("correlation_rigid", "correlation_after", "correlation_bone")


def is_accepted(reference, cbct):
    try:
        validate_reference(reference, cbct)
    except FedrtError:
        return False
    return True


def main(data_directory, patient_count):
    scans = [case.scan for case in find_cases(data_directory) if case.is_usable]
    scans = scans[:: -max(len(scans) // patient_count, 1)][:patient_count]
    rows_by_group = defaultdict(list)
    for index, scan in enumerate(scans):
        cbct, _ = simulate_treatment_cbct(scan.read_hu(), scan.grid, seed=index)
        for label, ct_scan in (("true", scan), ("wrong", scans[index - 1])):
            registered, _ = register_ct_to_cbct(ct_scan.read_hu(), ct_scan.grid, cbct)
            for reference in (registered, build_reference_from_deformed_ct(registered.hu, cbct)):
                values = [getattr(reference.quality, measure) for measure in MEASURES]
                group = f"{label} CT, {reference.quality.method}"
                rows_by_group[group].append([is_accepted(reference, cbct), *values])
    for group, rows in rows_by_group.items():
        accepted, *columns = np.transpose(rows)
        print(f"{group}: {accepted.sum():.0f} of {len(rows)} accepted")
        for measure, values in zip(MEASURES, columns, strict=True):
            print(f"  {measure:17} {np.sort(values).round(2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--patients", type=int, default=36)
    options = parser.parse_args()
    main(options.data, options.patients)
