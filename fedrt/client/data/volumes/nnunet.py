"""Find cases in nnU-Net (v1 and v2) and Medical Segmentation Decathlon directories."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from fedrt.client.data.case import MAX_STRUCTURES_PER_SCAN, Case, DataIssue, Modality
from fedrt.client.data.volumes import naming
from fedrt.client.data.volumes.header import get_volume_stem
from fedrt.client.data.volumes.io import read_volume_header
from fedrt.client.data.volumes.path_names import identify_sibling_names
from fedrt.client.data.volumes.scan import LabelDefinitions, LabelMapScan, VolumeScan
from fedrt.shared.config.settings import normalize_name
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import validate_input_file

_SPLIT_BY_IMAGE_DIRECTORY = {"imagestr": "train", "imagests": "test"}
_SPLIT_BY_LABEL_DIRECTORY = {"labelstr": "train", "labelsts": "test"}
MAX_DATASET_JSON_BYTES = 16 << 20  # v1 lists every case
_CHANNEL_KEYS = ("channelnames", "modality")  # v2, v1
_JSON_SYNTAX_HINT = 'Save it as UTF-8, with "straight quotes", no comments, and / in paths.'


class _DatasetJson(BaseModel):
    labels: dict[str, int | list[int] | str]
    channels: dict[int, str] = Field({0: "CT"}, validation_alias=AliasChoices(*_CHANNEL_KEYS))


@dataclass(frozen=True)
class _NnunetDataset:
    labels: LabelDefinitions
    channels: Mapping[int, str]
    ct_channel: int


def is_nnunet_image(path: Path) -> bool:
    return path.parent.name.lower() in _SPLIT_BY_IMAGE_DIRECTORY


def is_nnunet_label_map(path: Path) -> bool:
    return path.parent.name.lower() in _SPLIT_BY_LABEL_DIRECTORY


def find_nnunet_cases(dataset_json_path: Path, volumes: Sequence[Path]) -> list[Case]:
    """Find the cases among `volumes`, which are under the parent of `dataset_json_path`."""
    dataset = _read_dataset_json(dataset_json_path)
    images, label_maps = defaultdict(list), defaultdict(list)
    for path in filter(is_nnunet_label_map, volumes):
        label_maps[
            _SPLIT_BY_LABEL_DIRECTORY[path.parent.name.lower()], get_volume_stem(path)
        ].append(path)
    for path in filter(is_nnunet_image, volumes):
        split, name = _SPLIT_BY_IMAGE_DIRECTORY[path.parent.name.lower()], get_volume_stem(path)
        match = re.fullmatch(r"(.+)_(\d{4})", name)
        # Decathlon names have no channel suffix, but may still end in four digits.
        if not match or (split, name) in label_maps or int(match[2]) not in dataset.channels:
            images[split, name].append(path)
        elif int(match[2]) == dataset.ct_channel:
            images[split, match[1]].append(path)
    cases = []
    identities = identify_sibling_names({name for _, name in (*images, *label_maps)})
    for split, name in sorted({*images, *label_maps}):
        identity = identities[name]
        patient, label = identity.patient, naming.join_label(split, identity.label)
        modality = naming.infer_modality(dataset.channels[dataset.ct_channel], name)
        try:
            scan = _build_scan(
                images[split, name], label_maps[split, name], dataset.labels, modality
            )
            cases.append(Case(patient, label, modality, scan, identity.issues))
        except FedrtError as error:
            cases.append(Case(patient, label, modality, None, (DataIssue.from_error(error),)))
    return cases


def _build_scan(
    images: Sequence[Path], label_maps: Sequence[Path], labels: LabelDefinitions, modality: Modality
) -> VolumeScan:
    if not images:
        raise FedrtError(
            f"{label_maps[0]} has no image.",
            code="missing-image",
            hint="Add it under the same name.",
        )
    for paths in (images, label_maps):
        if len(paths) > 1:
            raise FedrtError(
                f"{paths[0]} and {paths[1].name} belong to the same case.",
                code="duplicate-scan-name",
                hint="Remove one of them.",
            )
    header = read_volume_header(images[0])
    if label_maps:
        return LabelMapScan(header, modality, label_maps[0], labels)
    return VolumeScan(header, modality)


def _read_dataset_json(path: Path) -> _NnunetDataset:
    validate_input_file(path, MAX_DATASET_JSON_BYTES, "a dataset.json")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=tuple)
        tables = (
            (normalize_name(key), _build_unique_dict(path, pairs))
            for key, pairs in content
            if normalize_name(key) in ("labels", *_CHANNEL_KEYS)
        )
        fields = _build_unique_dict(path, tables)
        if len(fields["labels"]) > MAX_STRUCTURES_PER_SCAN + 1:  # plus the background
            raise FedrtError(
                f"{path} has over {MAX_STRUCTURES_PER_SCAN:,} labels.",
                code="too-many-structures",
                hint="Remove the unused labels.",
            )
        dataset_json = _DatasetJson.model_validate(fields)
        labels = _parse_labels(dataset_json)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, OSError) as error:
        raise FedrtError(
            f"{path} cannot be read as JSON: {error}.", code="invalid-json", hint=_JSON_SYNTAX_HINT
        ) from None
    except ValueError, KeyError, TypeError:
        raise FedrtError(
            f"{path} does not describe its labels and channels.",
            code="invalid-dataset-json",
            hint='Write them as "labels": {"background": 0, "Bladder": 1}, '
            '"channel_names": {"0": "CT"}.',
        ) from None
    channel_names = {
        channel: normalize_name(name) for channel, name in dataset_json.channels.items()
    }
    # A single channel may be named after its normalization, so its voxels are validated instead.
    channels = [
        channel
        for channel, channel_name in channel_names.items()
        if channel_name in ("ct", "cbct") or len(channel_names) == 1
    ]
    if len(channels) != 1:
        raise FedrtError(
            f'{path} has {len(channels)} channels named "CT" or "CBCT"; expected 1.',
            code="ambiguous-channel",
            hint="Correct the channel names.",
        )
    return _NnunetDataset(labels, dataset_json.channels, channels[0])


def _build_unique_dict(path: Path, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, rejecting conflicting duplicate keys, of which `json` keeps the last."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise FedrtError(
                f"{path} defines {key!r:.80} twice.",
                code="duplicate-key",
                hint="Remove one definition.",
            )
        table[key] = value
    return table


def _parse_labels(dataset_json: _DatasetJson) -> LabelDefinitions:
    structures: dict[str, list[int]] = {}
    for key, value in dataset_json.labels.items():
        if isinstance(value, str):  # v1 and Decathlon map a value to its name
            name, values = (value, [int(key)]) if key.isdecimal() else (key, [int(value)])
        else:
            name, values = key, value if isinstance(value, list) else [value]
        if any(values):
            structures.setdefault(name, []).extend(values)
    ignore_label = next(
        (
            structures.pop(label_name)[0]
            for label_name in list(structures)
            if normalize_name(label_name) == "ignore"
        ),
        None,
    )
    return LabelDefinitions(structures, ignore_label)
