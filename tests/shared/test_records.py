import hashlib
import json
from pathlib import Path
from typing import Annotated, ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from fedrt.shared.records import AddedKey, Record, VersionedRecord, compute_digest
from tests.errors import raises_code


def parse_fields(record_class, fields):
    return record_class.from_json(json.dumps(fields), source_path=Path("record.json"))


def rename_length(fields):
    return {"length_cm": fields.pop("length")} | fields


def convert_length_to_mm(fields):
    return {"length_mm": 10 * fields.pop("length_cm")} | fields


class Measurement(VersionedRecord):
    migrations: ClassVar = {1: rename_length, 2: convert_length_to_mm}

    format: int = 3
    length_mm: float


@pytest.mark.parametrize(
    "fields",
    [{"format": 1, "length": 2}, {"format": 2, "length_cm": 2}, {"format": 3, "length_mm": 20}],
)
def test_each_format_is_migrated_to_the_current_one(fields):
    assert parse_fields(Measurement, fields) == Measurement(format=3, length_mm=20)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"format": 4, "length_mm": 20}, "newer-format"),
        ({"format": 0, "length": 2}, "corrupt-file"),
        ({"format": 1, "length_mm": 20}, "corrupt-file"),
        ({"format": "1", "length": 2}, "corrupt-file"),
        ({"length_mm": 20}, "corrupt-file"),
        ([], "corrupt-file"),
    ],
)
def test_an_unreadable_record_is_rejected(fields, code):
    with raises_code(code, match="record.json"):
        parse_fields(Measurement, fields)


class WarmupRecord(Record):
    steps: int
    warmup_steps: Annotated[int, AddedKey(0)] = Field(default=10, alias="warmup")


class NestedRecord(VersionedRecord):
    first: WarmupRecord | None = None
    queue: tuple[WarmupRecord, ...] = ()
    by_site: dict[str, list[WarmupRecord]] = Field(default_factory=dict)
    retry: Annotated[WarmupRecord, AddedKey({"steps": 0})] = WarmupRecord(steps=5)


def make_legacy_job(steps):
    schedule = {"steps": steps}
    return {"format": 1, "first": schedule, "queue": [schedule], "by_site": {"a": [schedule]}}


def test_missing_keys_load_with_their_legacy_values_at_every_depth():
    job = parse_fields(NestedRecord, make_legacy_job(3))
    assert job.first == job.queue[0] == job.by_site["a"][0] == WarmupRecord(steps=3, warmup=0)
    assert job.retry == WarmupRecord(steps=0, warmup=0)


def test_a_new_record_keeps_its_defaults_when_saved_and_loaded(tmp_path):
    NestedRecord(first=WarmupRecord(steps=3)).save(tmp_path / "job.json")
    job = NestedRecord.load(tmp_path / "job.json")
    assert (job.first.warmup_steps, job.retry.steps) == (10, 5)


@given(st.integers(0, 10**6))
def test_added_keys_leave_the_digest_of_a_stored_record_unchanged(steps):
    fields = make_legacy_job(steps)
    expected = hashlib.sha256(json.dumps([fields], sort_keys=True).encode()).hexdigest()
    assert compute_digest(parse_fields(NestedRecord, fields)) == expected


def test_each_value_of_an_added_key_has_its_own_digest():
    assert len({compute_digest(WarmupRecord(steps=3, warmup=warmup)) for warmup in (0, 1, 10)}) == 3


def test_digest_rejects_other_objects():
    with pytest.raises(TypeError, match="got set"):
        compute_digest({1})
