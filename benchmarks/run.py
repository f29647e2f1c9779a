"""Run the benchmarks that docs/performance.md reports, one after the other.

    python benchmarks/run.py [NAME ...]

Those on real scans take them from the archives in the directory that FEDRT_TEST_DATA names.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COHORT, PELVIS = "headneck-openkbp", "pelvis-male-raystation/Pelvic-Ref002"
# The script, its data, and about how many minutes it takes on two cores.
BENCHMARKS = {
    "startup": ("startup", None, 1),
    "scoring": ("scoring", None, 1),
    "simulated-cbct": ("simulated_cbct", None, 1),
    "predict": ("predict", PELVIS, 1),
    "dicom": ("dicom", PELVIS, 3),
    "rounds": ("round_overhead", None, 4),
    "busy": ("round_busy", None, 4),
    "sites": ("round_scale", None, 1),
    "patients": ("scale", None, 2),
    "soak": ("round_soak", None, 2),
    "training": ("training", COHORT, 15),
    "flare": ("flare_training", COHORT, 30),
    "cyclegan": ("cyclegan", COHORT, 15),
    "registration": ("registration", "pancreas-ct-cbct-mim/Pancreas-CT-CB_001", 5),
    "wrong-patient": ("wrong_patient", "thorax-lctsc", 10),
    "phantoms": ("federation", None, 10),
    "federation": ("federation", COHORT, 70),
}


def extract_data_set(data_set, directory):
    """Return the path of the extracted `data_set`, or None if its archive is missing."""
    archive = Path(os.environ.get("FEDRT_TEST_DATA", "")) / f"{data_set.partition('/')[0]}.tar.xz"
    if not archive.is_file():
        print(f"Skipped: FEDRT_TEST_DATA does not contain {archive.name}")
        return None
    if not (directory / data_set).exists():
        with tarfile.open(archive) as tar:
            tar.extractall(directory, filter="data")
    return directory / data_set


def main(names):
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    failed = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        for name in names:
            script, data_set, minutes = BENCHMARKS[name]
            print(f"\n== {name}: benchmarks/{script}.py, about {minutes} min", flush=True)
            arguments = [extract_data_set(data_set, Path(scratch_directory))] if data_set else []
            command = [sys.executable, Path(__file__).with_name(f"{script}.py"), *arguments]
            if all(arguments) and subprocess.call(command):
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(BENCHMARKS))
