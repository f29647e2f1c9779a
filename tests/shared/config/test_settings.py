"""Settings files as users save them load identically, or fail with the cause."""

import os
import tomllib
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.config import SiteSettings
from fedrt.shared.config.settings import format_toml, normalize_name, write_settings
from tests.errors import raises_code

SITE_TOML = 'data = "Données 1/new/test"\n[aliases]\n"Rückenmark" = ["Moelle épinière"]\n'


def load_site_file(directory, content):
    (directory / "site.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return SiteSettings.from_toml_file(directory / "site.toml")


@pytest.mark.parametrize(
    "content",
    [
        SITE_TOML.encode("utf-8-sig"),
        SITE_TOML.replace("\n", "\r\n"),
        SITE_TOML.replace("\n", "\r"),
        SITE_TOML.replace("data", "DATA").replace("aliases", "Aliases"),
        SITE_TOML.replace('["Moelle épinière"]', "'Moelle épinière'"),
        SITE_TOML.replace('"Données 1/new/test"', r"'Données 1\new\test'"),
        SITE_TOML.replace('"Données 1/new/test"', r"'.\Données 1\new\test\'"),
        SITE_TOML.replace("/", "\\\\"),
    ],
)
def test_site_file_variants_load_identically(tmp_path, content):
    assert load_site_file(tmp_path, content) == load_site_file(tmp_path, SITE_TOML)


@pytest.mark.parametrize(
    ("content", "code", "hint"),
    [
        (SITE_TOML.replace("/", "\\"), "invalid-path", "backslash"),
        (r'data = "\\nas\temp"', "invalid-path", "backslash"),
        (r'data = "D:\Users\export"', "invalid-toml", "backslash"),
        (r'data = "a\u0000"', "invalid-path", "backslash"),
        (r"data = 'D:\export'", "windows-path", "mount point"),
        (r"data = '\\nas\export'", "windows-path", "mount point"),
        ('["line 99"]\n["line 99"]', "invalid-toml", "once for each name"),
        ("data = \u201cexport\u201d", "invalid-toml", "curly quotes"),
        ("data = \u2018export\u2019", "invalid-toml", "curly quotes"),
        ('data\xa0= "export"', "invalid-toml", "invisible character"),
        (SITE_TOML.replace('"Rückenmark"', "Rückenmark"), "invalid-toml", "accents or spaces"),
        (SITE_TOML.replace('"Rückenmark"', "Spinal Cord"), "invalid-toml", "accents or spaces"),
        (SITE_TOML + "[aliases]", "invalid-toml", "once for each name"),
        (SITE_TOML.encode("utf-16"), "invalid-encoding", "UTF-8"),
        (SITE_TOML.encode("cp1252"), "invalid-encoding", "UTF-8"),
        ("threads = " + "1" * 5000, "invalid-toml", "name = value"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_malformed_file_reports_its_cause(tmp_path, content, code, hint):
    with raises_code(code) as exc_info:
        load_site_file(tmp_path, content)
    assert hint in exc_info.value.hint


def test_path_is_relative_to_the_file_or_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/physics")
    monkeypatch.chdir(tmp_path.parent)
    relative_directory = Path(tmp_path.name)
    assert load_site_file(relative_directory, 'data = "export"').data == tmp_path / "export"
    assert load_site_file(relative_directory, r"data = '~\export'").data == Path(
        "/home/physics/export"
    )
    assert (
        load_site_file(relative_directory, 'data = "~old export"').data == tmp_path / "~old export"
    )


def test_name_normalization_ignores_unicode_composition():
    composed, decomposed = (unicodedata.normalize(form, "Rückenmark") for form in ("NFC", "NFD"))
    assert (
        normalize_name(decomposed)
        == normalize_name(composed.upper())
        != normalize_name("Ruckenmark")
    )


@pytest.mark.parametrize("file_name", ["site.toml.txt", "Site.TOML"])
def test_missing_file_suggests_a_similar_name(tmp_path, file_name):
    (tmp_path / file_name).touch()
    with raises_code("path-not-found", match=file_name):
        SiteSettings.from_toml_file(tmp_path / "site.toml")


def test_fifo_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "site.toml")
    with raises_code("path-not-found"):
        SiteSettings.from_toml_file(tmp_path / "site.toml")


def test_error_message_length_is_bounded(tmp_path):
    with raises_code("invalid-settings") as exc_info:
        load_site_file(tmp_path, "".join(f"{'x' * 500}{n} = 1\n" for n in range(1000)))
    assert len(str(exc_info.value)) < 10_000


toml_strings = st.text(st.sampled_from('[], \n"\\\x7fé'), max_size=5)


@given(st.dictionaries(toml_strings, st.lists(toml_strings, max_size=3), max_size=3))
def test_format_toml_round_trips_with_one_line_per_key(table):
    text = format_toml(table)
    assert tomllib.loads(text) == table
    assert text.count("\n") == len(table)


def test_written_settings_load_unchanged(tmp_path):
    expected = load_site_file(tmp_path, SITE_TOML + '[dicom]\nroi_types = {"Prostata 1" = "CTV"}')
    write_settings(tmp_path / "copy.toml", expected)
    assert SiteSettings.from_toml_file(tmp_path / "copy.toml") == expected
