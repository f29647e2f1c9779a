import shutil
from dataclasses import replace

import pytest

from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.verification import restore_frozen_names, verify_cohort
from tests.client.data.volumes.builders import make_ct_array, write_test_volume
from tests.errors import raises_code


def write_distinct_scans(data_directory, names, first_offset_hu=0):
    for offset_hu, name in enumerate(names.split(), first_offset_hu):
        write_test_volume(make_ct_array() + offset_hu, data_directory / name / "ct.nii")


def resume_cohort(data_directory, frozen_cohort):
    cases = restore_frozen_names(find_cases(data_directory), [frozen_cohort])
    verify_cohort(Cohort.from_cases(cases, frozen_cohort), frozen_cohort)
    return list_names(cases)


def list_names(scans):
    return [(scan.patient, scan.label) for scan in scans]


@pytest.mark.parametrize(
    "names",
    [
        pytest.param("p1_frame01 p1_frame11 p2_frame01", id="merged"),
        pytest.param("set_1/case_01 set_1/case_02", id="separated"),
        pytest.param("north/smith north/jones south/lee south/kim", id="ambiguous"),
    ],
)
def test_regrouped_scans_keep_their_frozen_names_and_changes_are_detected(tmp_path, names):
    write_distinct_scans(tmp_path, names)
    frozen_cohort = Cohort.from_cases(find_cases(tmp_path, patient_pattern="([^/]+)/"))
    frozen_names = list_names(frozen_cohort.scans)
    assert list_names(find_cases(tmp_path)) != frozen_names
    assert resume_cohort(tmp_path, frozen_cohort) == frozen_names
    write_distinct_scans(tmp_path, names.split()[0], first_offset_hu=9)
    with raises_code("cohort-changed"):
        resume_cohort(tmp_path, frozen_cohort)


def test_archive_that_a_legacy_cohort_excluded_stays_excluded_but_a_new_one_is_a_change(tmp_path):
    data_directory = tmp_path / "data"
    write_distinct_scans(tmp_path, "data/p1 p2 p3")
    [case] = find_cases(data_directory)
    archive_case = replace(case, patient="p2", label="p2.zip", scan=None)
    cohort = Cohort.from_cases([case, archive_case])
    legacy_scan = cohort.scans[0].model_copy(update={"signature": None})
    frozen_cohort = cohort.model_copy(update={"scans": (legacy_scan,)})
    shutil.make_archive(data_directory / "p2", "zip", tmp_path / "p2")
    assert resume_cohort(data_directory, frozen_cohort) == [("p1", "ct")]
    shutil.make_archive(data_directory / "p3", "zip", tmp_path / "p3")
    with raises_code("cohort-changed", match="p3.* is new"):
        resume_cohort(data_directory, frozen_cohort)
