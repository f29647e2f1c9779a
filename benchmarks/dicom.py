"""DICOM: against plastimatch, a second check against the first, and 10 to 1,000 patients.

Run with: python benchmarks/dicom.py PATIENT_DIRECTORY [--patients 10 100 1000] [--slices 40]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import numpy as np

from fedrt.client.check.command import run_data_check
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case

REPEATS = 5
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASUREMENT_SCRIPT = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
)


def measure_command(*arguments):
    """Return wall seconds, CPU seconds and peak MiB."""
    return np.array(
        subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, *arguments]).split(),
        float,
    )


def measure_call(function):
    wall_s, cpu_s = perf_counter(), process_time()
    function()
    return np.array([perf_counter() - wall_s, process_time() - cpu_s])


def measure_check(data_directory, output_directory):
    return measure_command(
        sys.executable, "-m", "fedrt", "check", data_directory, "--json", "--out", output_directory
    )


def read_scans_and_masks(data_directory):
    for case in find_cases(data_directory):
        case.scan.read_hu()
        case.scan.read_masks(case.scan.structures)


def benchmark_reading(data_directory, scratch_directory):
    output_directory = scratch_directory / "out"
    convert = ("plastimatch", "convert", "--input", data_directory, "--xor-contours")
    runs = {
        "plastimatch, one uncompressed file": lambda: measure_command(
            *convert, "--output-ss-img", output_directory / "all.mha"
        ),
        "plastimatch, a file for each mask": lambda: measure_command(
            *convert, "--output-prefix", output_directory / "masks"
        ),
        "fedrt, image and masks in memory": lambda: measure_call(
            lambda: read_scans_and_masks(data_directory)
        ),
        "fedrt check, first": lambda: measure_check(data_directory, output_directory / "command"),
        "fedrt check, second": lambda: measure_check(data_directory, output_directory / "command"),
        "check(), first": lambda: measure_call(
            lambda: run_data_check(data_directory, output_directory=output_directory / "call")
        ),
        "check(), second": lambda: measure_call(
            lambda: run_data_check(data_directory, output_directory=output_directory / "call")
        ),
    }
    times = {name: [] for name in runs}
    for _ in range(1 + REPEATS):  # the first round warms the disk cache and the bytecode
        output_directory.mkdir()
        for name, run in runs.items():
            times[name].append(run()[:2])
        shutil.rmtree(output_directory)
    medians = [
        [median(column) for column in zip(*rounds[1:], strict=True)] for rounds in times.values()
    ]
    print(f"{'':38}{'wall s':>8}{'CPU s':>8}   ratio to the first row")
    for name, (wall_s, cpu_s) in zip(runs, medians, strict=True):
        print(
            f"{name:38}{wall_s:8.3f}{cpu_s:8.3f}{wall_s / medians[0][0]:8.2f}"
            f"{cpu_s / medians[0][1]:6.2f}"
        )
    for name, (first, second) in {"command": medians[3:5], "call": medians[5:7]}.items():
        wall_s, cpu_s = np.divide(first, second)
        print(f"second check, {name}: {wall_s:.1f} times faster ({cpu_s:.1f} in CPU time)")


def benchmark_writing(data_directory, scratch_directory):
    (case,) = find_cases(data_directory)
    masks = case.scan.read_masks(case.scan.structures)
    files = (
        "--output-ss-img",
        scratch_directory / "all.mha",
        "--output-ss-list",
        scratch_directory / "all.txt",
    )
    measure_command("plastimatch", "convert", "--input", data_directory, "--xor-contours", *files)
    files = (
        "--input-ss-img",
        scratch_directory / "all.mha",
        "--input-ss-list",
        scratch_directory / "all.txt",
    )
    peer_times = measure_command(
        "plastimatch",
        "convert",
        *files,
        "--referenced-ct",
        data_directory,
        "--output-dicom",
        scratch_directory / "plastimatch",
    )
    fedrt_times = measure_call(
        lambda: case.scan.write_masks(masks, scratch_directory / "fedrt", model_name="benchmark")
    )
    print(
        f"writing {len(masks)} structures, CPU s: plastimatch {peer_times[1]:.2f}, "
        f"fedrt {fedrt_times[1]:.2f}"
    )


def benchmark_scaling(counts, slice_count, scratch_directory):
    grid = VoxelGrid.from_spacing((slice_count, 64, 64), (3, 4, 4))
    z, y, x = np.ogrid[-1 : 1 : slice_count * 1j, -1:1:64j, -1:1:64j]
    body, organ = (x**2 + y**2 + z**2 < radius**2 for radius in (0.9, 0.3))
    masks = {"Body": Mask.from_dense(body), "Bladder": Mask.from_dense(organ)}
    data_directory, written_count = scratch_directory / "cohort", 0
    print(f"\npatients of {slice_count} slices: first check, CPU ms each, peak MiB; second check")
    for count in counts:
        for index in range(written_count, count):
            hu = np.where(body, np.random.default_rng(index).integers(0, 80, grid.shape), -1000)
            write_dicom_case(hu, masks, grid, data_directory / str(index), patient=f"P{index}")
        written_count = count
        first, second = (
            measure_check(data_directory, scratch_directory / f"out{count}") for _ in range(2)
        )
        print(
            f"{count:6}{first[1]:8.2f} s{1000 * first[1] / count:7.1f} ms{first[2]:6.0f} MiB"
            f"{second[1]:8.2f} s, {first[1] / second[1]:.0f} times faster"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patient", type=Path, help="a directory with one CT and its RTSTRUCT")
    parser.add_argument("--patients", type=int, nargs="*", default=[10, 100, 1000])
    parser.add_argument("--slices", type=int, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        # Compiled modules are kept, as they are in an installed package.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{scratch_directory}/bytecode"
        benchmark_reading(arguments.patient, Path(scratch_directory))
        benchmark_writing(arguments.patient, Path(scratch_directory))
        benchmark_scaling(sorted(arguments.patients), arguments.slices, Path(scratch_directory))


if __name__ == "__main__":
    main()
