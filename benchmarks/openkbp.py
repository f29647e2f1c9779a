"""The real cohort of the benchmarks: head-and-neck CT from OpenKBP, one directory per patient."""

import numpy as np

from fedrt.client.data.discovery import find_cases

STRUCTURES = ("Brainstem", "SpinalCord", "Mandible", "LeftParotid", "RightParotid")


def read_cases(data_directory):
    return find_cases(data_directory, structures=STRUCTURES)


def write_peer_case(case, directory):
    """Write the arrays of a `textbook.LabeledScan`, so that a peer spends no time parsing."""
    labels = np.zeros(case.scan.grid.shape, np.uint8)
    for name, mask in case.read_study_masks().items():
        labels[mask.box][mask.voxels] = STRUCTURES.index(name) + 1
    directory.mkdir(parents=True, exist_ok=True)
    np.savez(directory / f"{case.patient}.npz", hu=case.scan.read_hu(), labels=labels)
