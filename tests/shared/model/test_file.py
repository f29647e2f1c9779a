import shutil

import numpy as np
import pytest
import safetensors.numpy

from fedrt.shared.model.file import TrainedModel, load_ensemble
from tests.errors import raises_code
from tests.shared.models import make_trained_model


def test_model_round_trips_with_deterministic_bytes(tmp_path):
    contents = set()
    for _ in range(8):
        make_trained_model().save(tmp_path)
        contents.add((path := TrainedModel.get_path(tmp_path, "multi-site/fold-1")).read_bytes())
    loaded = TrainedModel.load(path)
    assert len(contents) == 1 and loaded.provenance == make_trained_model().provenance
    np.testing.assert_equal(loaded.weights, make_trained_model().weights)


def test_model_without_checksum_loads(tmp_path):
    metadata = {"fedrt": make_trained_model().provenance.model_dump_json()}
    weights = {name: array.copy() for name, array in make_trained_model().weights.items()}
    safetensors.numpy.save_file(weights, tmp_path / "first", metadata)
    np.testing.assert_equal(
        TrainedModel.load(tmp_path / "first").weights, make_trained_model().weights
    )


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[:-9],
        lambda content: content[:-40] + bytes(40),
        lambda content: content.replace(b'"F32"', b'"I32"'),
        lambda content: content.replace(b'"F32","shape":[4]', b'"BF16","shape":[8]')[:-1],
        lambda content: content.replace(b'north\\": 1', b'north\\": 2'),
    ],
    ids=["truncated", "zero-filled", "changed dtype", "unsupported dtype", "changed fold"],
)
def test_corrupt_model_is_rejected(tmp_path, corrupt_content):
    make_trained_model().save(tmp_path)
    path = TrainedModel.get_path(tmp_path, "multi-site/fold-1")
    path.write_bytes(corrupt_content(path.read_bytes()))
    with raises_code("corrupt-file"):
        TrainedModel.load(path)


def test_ensemble_ignores_desktop_metadata_and_rejects_duplicate_folds(tmp_path):
    for fold in (1, 2):
        make_trained_model(fold).save(tmp_path)
    model_directory = tmp_path / "models/multi-site"
    first_path = (model_directory / "fold-1.safetensors").rename(
        model_directory / "FOLD-1.SAFETENSORS"
    )
    for metadata_name in ("._a.safetensors", "__MACOSX/._a.safetensors", ".Trash/a.safetensors"):
        (model_directory / metadata_name).parent.mkdir(exist_ok=True)
        (model_directory / metadata_name).write_bytes(b"\0\5\x16\7")
    for metadata_name in (".DS_Store", "Thumbs.db", "desktop.ini"):
        (model_directory / metadata_name).touch()
    assert [
        model.provenance.held_out_fold_by_site["north"] for model in load_ensemble(model_directory)
    ] == [
        1,
        2,
    ]
    shutil.copy(first_path, model_directory / "fold-1 - Copy.safetensors")
    with raises_code("duplicate-fold"):
        load_ensemble(model_directory)
