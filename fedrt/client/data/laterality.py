"""Detect structures that lie on the opposite side from the one in their name."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import DataIssue, Modality
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.structure_names import Side, parse_side, split_words

_BODY_THRESHOLD_HU = -500
_MIDLINE_MARGIN_MM = 15  # a structure closer to the midline has no side
_OFF_MIDLINE_WORDS = frozenset({"atrium", "ventricle", "vent", "coronary", "liver", "hepatic"})
_X_SIGN_BY_SIDE = {"left": 1, "right": -1}
_BODY_SAMPLING_STRIDE = 4


def iter_laterality_issues(
    hu: NDArray[np.int16], masks: Mapping[str, Mask], grid: VoxelGrid, modality: Modality
) -> Iterator[DataIssue]:
    """Yield an issue per mislabeled mask. It is fatal if the landmark is reliable."""
    sides = {
        name: side
        for name in masks
        if (side := parse_side(name)) and _OFF_MIDLINE_WORDS.isdisjoint(split_words(name))
    }
    x_mm = {
        name: _compute_centroid_x_mm(masks[name].voxels, masks[name].offset, 1, grid)
        for name in sides
    }
    for name, side in sides.items():
        # Prefer the contralateral organ: a crop or a CBCT does not show the body's midline.
        contralateral_name = next(
            (
                other_name
                for other_name in sides
                if sides[other_name] != side
                and _get_organ_words(other_name) == _get_organ_words(name)
            ),
            None,
        )
        if contralateral_name and abs(x_mm[name] - x_mm[contralateral_name]) > _MIDLINE_MARGIN_MM:
            landmark_mm, is_reliable = x_mm[contralateral_name], True
        else:
            stride = _BODY_SAMPLING_STRIDE
            body = hu[masks[name].box[0], ::stride, ::stride] > _BODY_THRESHOLD_HU
            if not body.any():
                continue
            landmark_mm = _compute_centroid_x_mm(body, (masks[name].offset[0], 0, 0), stride, grid)
            lateral_axis = 1 + int(np.abs(grid.axis_vectors_mm[1:, 0]).argmax())
            is_reliable = modality == "CT" and not body.take([0, -1], lateral_axis).any()
        if (x_mm[name] - landmark_mm) * _X_SIGN_BY_SIDE[side] < -_MIDLINE_MARGIN_MM:
            yield _build_laterality_issue(name, side, is_reliable=is_reliable)


def _build_laterality_issue(name: str, side: Side, *, is_reliable: bool) -> DataIssue:
    actual_side = "right" if side == "left" else "left"
    if is_reliable:
        return DataIssue(
            f"{name} is named {side}, but lies on the patient's {actual_side}.",
            "Correct its name, its alias or the patient position.",
            is_fatal=True,
            code="wrong-side",
        )
    return DataIssue(
        f"{name} is named {side}, but lies on the {actual_side} of the field of view.",
        "Review the contour, its name, its alias and the patient position.",
        code="possibly-wrong-side",
    )


def _get_organ_words(name: str) -> list[str]:
    return [word for word in split_words(name) if not parse_side(word)]


def _compute_centroid_x_mm(
    voxels: NDArray[np.bool_], offset: tuple[int, ...], stride: int, grid: VoxelGrid
) -> float:
    projections = [voxels.sum(axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1))]
    centroid = np.array(
        [np.average(range(len(projection)), weights=projection) for projection in projections]
    )
    return float(
        grid.origin_mm[0] + (offset + centroid * (1, stride, stride)) @ grid.axis_vectors_mm[:, 0]
    )
