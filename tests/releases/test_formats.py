"""Study ids, JSON keys and tensor names equal those that each release pinned in `pinned/`."""

import json

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from fedrt.shared.config.study import Study
from fedrt.shared.records import VersionedRecord
from tests.releases import formats

RELEASES = ("0.2.0",)
# `DataIssue` is stored only in the cache of `fedrt check`, which no other release reads.
CACHE_ONLY_RECORDS = {"about about=case about=contours about=image fatal reason remedy"}


@pytest.fixture(scope="module", params=RELEASES)
def pinned_formats(request):
    return json.loads((formats.PINNED_DIRECTORY / f"{request.param}.json").read_bytes())


class StoredStudy(VersionedRecord):
    study: Study


def find_incompatible_records(pinned_records, schemas):
    """Return the pinned key lists that are left without a schema in a one-to-one matching.

    A schema matches if it has every pinned key and requires no other. Class names play no part.
    """
    key_ranges = [(set(s.get("required", ())), set(formats.list_keys(s))) for s in schemas]
    is_match = np.array(
        [
            [required <= set(record.split()) <= allowed for required, allowed in key_ranges]
            for record in pinned_records
        ]
    )
    pairs = zip(*linear_sum_assignment(is_match, maximize=True), strict=True)
    matched_rows = {row for row, column in pairs if is_match[row, column]}
    return [record for row, record in enumerate(pinned_records) if row not in matched_rows]


def test_a_stored_study_keeps_its_id(pinned_formats, tmp_path):
    for expected_id, text in pinned_formats["studies"].items():
        study = StoredStudy.from_json(
            f'{{"format": 1, "study": {text}}}', source_path=tmp_path
        ).study
        assert study.id == expected_id, "Annotate each new study key with AddedKey."


def test_records_keep_their_json_keys(pinned_formats):
    records = [keys for keys in pinned_formats["records"] if keys not in CACHE_ONLY_RECORDS]
    assert find_incompatible_records(records, formats.collect_schemas()) == []


@pytest.mark.parametrize(
    ("keys", "required_keys", "is_compatible"),
    [("a b c", "a", True), ("a b c", "a c", False), ("a", "a", False), ("a renamed", "a", False)],
)
def test_only_an_optional_key_may_be_added(keys, required_keys, is_compatible):
    schema = {"properties": {key: {} for key in keys.split()}, "required": required_keys.split()}
    assert find_incompatible_records(["a b"], [schema]) == ([] if is_compatible else ["a b"])


def test_networks_keep_their_tensor_names_and_shapes(pinned_formats):
    for network_name, expected_shapes in pinned_formats["networks"].items():
        assert formats.describe_network(network_name) == expected_shapes


def test_optimizer_checkpoints_keep_their_tensor_names_and_shapes(pinned_formats):
    for optimizer_name, expected_shapes in pinned_formats["optimizers"].items():
        assert formats.describe_optimizer(optimizer_name) == expected_shapes
