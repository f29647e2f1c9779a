"""Marker files that label generated data, so that study reports can state its origin."""

from pathlib import Path

from fedrt.shared.filesystem import write_atomically

PHANTOM_MARKER_FILE = "PHANTOMS.txt"
SIMULATED_CBCT_MARKER_FILE = "GENERATED.txt"


def write_phantom_marker(data_directory: Path) -> None:
    write_atomically(
        data_directory / PHANTOM_MARKER_FILE, "fedrt generated these scans. They show no patient.\n"
    )


def has_phantom_marker(data_directory: Path) -> bool:
    return _has_marker(data_directory, PHANTOM_MARKER_FILE)


def has_simulated_cbct_marker(data_directory: Path) -> bool:
    return _has_marker(data_directory, SIMULATED_CBCT_MARKER_FILE)


def _has_marker(data_directory: Path, marker_file_name: str) -> bool:
    return any(any(data_directory.glob("*/" * depth + marker_file_name)) for depth in range(3))
