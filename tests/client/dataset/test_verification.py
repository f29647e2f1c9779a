from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.verification import verify_cohort
from tests.errors import raises_code
from tests.simulations.hospitals import write_tiny_patient, write_tiny_sites


def test_newly_readable_scan_is_a_change_except_in_a_legacy_cohort(tmp_path):
    data_directory = write_tiny_sites(tmp_path, a=2)["a"]
    (data_directory / "a0/ct.nii.gz").write_bytes(b"corrupt")
    frozen_cohort = Cohort.from_cases(find_cases(data_directory))
    write_tiny_patient(data_directory / "a0", 5)
    cohort = Cohort.from_cases(find_cases(data_directory))
    with raises_code("cohort-changed", match="a0.* is new"):
        verify_cohort(cohort, frozen_cohort)
    legacy_scans = [scan.model_copy(update={"signature": None}) for scan in frozen_cohort.scans]
    verify_cohort(cohort, frozen_cohort.model_copy(update={"scans": tuple(legacy_scans)}))
