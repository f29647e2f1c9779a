import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.shared.filesystem import encode_file_name, lock_directory, write_atomically, write_csv
from fedrt.shared.records import VersionedRecord
from tests.errors import raises_code

file_names = st.text(st.sampled_from("ab./\\%2E<: é@"), min_size=1, max_size=6)


@given(file_names, file_names)
def test_encoded_file_names_are_safe_and_distinct(first, second):
    assert not set(encode_file_name(first)) & set("/\\<:")
    assert not encode_file_name(first).startswith(".")
    assert (encode_file_name(first) == encode_file_name(second)) == (first == second)


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ["a", "b", "c"], [["=1+1", -2.5, None]])
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1] == [
        "'=1+1",
        "-2.5",
        "",
    ]


@pytest.mark.parametrize("text", ["=2+2", "+A", "-A", "@A", "\t1", " =2+2"])
def test_csv_escapes_formulas_in_the_header(tmp_path, text):
    write_csv(tmp_path / "t.csv", [text], [[text]])
    assert (tmp_path / "t.csv").read_text().splitlines() == [f"'{text}"] * 2


def test_failed_write_keeps_the_old_file(tmp_path):
    write_atomically(tmp_path / "f", "old")
    with pytest.raises(UnicodeError):
        write_atomically(tmp_path / "f", "\ud800")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_directory_lock_is_exclusive(tmp_path):
    with (
        lock_directory(tmp_path),
        raises_code("directory-locked"),
        lock_directory(tmp_path),
    ):
        pass
    with lock_directory(tmp_path):
        pass


@pytest.mark.parametrize(
    ("text", "code"),
    [('{"format": 2}', "newer-format"), ('{"form', "corrupt-file"), ("[]", "corrupt-file")],
)
def test_unreadable_record_file_is_rejected(tmp_path, text, code):
    (tmp_path / "f").write_text(text)
    with raises_code(code):
        VersionedRecord.load(tmp_path / "f")
