import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

import fedrt  # noqa: F401  (disables Flower's telemetry before any test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """A function that extracts a public data set by name, or skips the test if it is absent."""
    data_directory = tmp_path_factory.mktemp("real")

    def extract_data_set(name):
        archive = Path(os.environ.get("FEDRT_TEST_DATA", "")) / f"{name}.tar.xz"
        if not archive.is_file():
            pytest.skip(f"FEDRT_TEST_DATA does not contain {archive.name}")
        if not (data_directory / name).exists():
            with tarfile.open(archive) as tar:
                tar.extractall(data_directory, filter="data")
        return data_directory / name

    return extract_data_set
