"""Content signatures, which identify the scans that show the same patient.

A signature holds keypoints: extrema of a difference of Gaussians at fixed scales in millimeters, so
their mutual distances depend on neither the grid nor the field of view. Matching uses geometric
hashing. Each keypoint forms tetrahedra with its nearest stronger neighbors. Scans that share a
tetrahedron match if the isometry between them aligns enough of their other keypoints.
"""

import base64
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.geometry import Mask, VoxelGrid

# Signatures are stored with runs, so these constants are part of the stored format.
_SCALES_MM = (10.0, 6.5, 4.0, 2.5)
MAX_KEYPOINTS = 256  # for each scale
_POSITION_STEP_MM = 0.2
_WINDOW_HU = (-250, 350)  # narrow, so that a copy with clipped values has the same keypoints
_MIN_SURROUND_HU = -130  # excludes the couch and other devices, which patients share
_MIN_CURVATURE_HU = 0.02  # excludes the rounding errors in uniform regions
_SUFFICIENT_KEYPOINTS = 128  # at one scale; with fewer, the next finer scale is added
_MAX_FINE_SCALE_VOXELS = 300_000
_SURROUND_SCALE_RATIO = 1.25
_GRID_STEP_RATIO = 0.75  # of the scale
_SAMPLE_STEP_RATIO = 0.62
_NEIGHBOR_OFFSETS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))


def compute_signature(hu: NDArray[np.int16], grid: VoxelGrid) -> str:
    """Encode the keypoints of `hu` as text. The result is empty if there are none."""
    spacing_mm = np.array(grid.spacing_mm)
    body_hu = _crop_to_body(hu, spacing_mm)
    rows: list[NDArray] = []
    for scale_index, scale_mm in enumerate(_SCALES_MM):
        voxel_count = body_hu.size * np.minimum(1, spacing_mm / scale_mm).prod()
        if rows and (
            len(rows[-1]) >= _SUFFICIENT_KEYPOINTS
            or voxel_count > _MAX_FINE_SCALE_VOXELS
            or scale_mm < _SAMPLE_STEP_RATIO * np.median(spacing_mm)
        ):
            break
        positions_mm, is_bright = _detect_keypoints(body_hu, spacing_mm, scale_mm)
        rows.append(np.c_[2 * scale_index + is_bright, np.rint(positions_mm / _POSITION_STEP_MM)])
    return base64.b64encode(np.concatenate(rows).astype("<u2").tobytes()).decode()


def decode_signature(signature: str) -> tuple[NDArray, NDArray[np.bool_], NDArray]:
    """Return the keypoints' scales in mm, polarities and positions in mm, strongest first."""
    rows = np.frombuffer(base64.b64decode(signature), "<u2").reshape(-1, 4).astype(np.int64)
    positions_mm = (rows[:, 1:] * _POSITION_STEP_MM).astype(np.float32)
    return np.take(_SCALES_MM, rows[:, 0] // 2), rows[:, 0] % 2 == 1, positions_mm


def _crop_to_body(hu: NDArray[np.int16], spacing_mm: NDArray) -> NDArray[np.int16]:
    strides = np.maximum(1, _SCALES_MM[0] // spacing_mm).astype(int)
    body = Mask.from_dense(hu[:: strides[0], :: strides[1], :: strides[2]] > _MIN_SURROUND_HU)
    return hu[
        tuple(
            slice(max(0, extent.start - 1) * stride, extent.stop * stride + 1)
            for extent, stride in zip(body.box, strides, strict=True)
        )
    ]


def _detect_keypoints(
    hu: NDArray[np.int16], spacing_mm: NDArray, scale_mm: float
) -> tuple[NDArray, NDArray[np.bool_]]:
    """Return the positions in mm and the polarities of the best localized extrema."""
    strides = np.maximum(1, _SAMPLE_STEP_RATIO * scale_mm // spacing_mm).astype(int)
    samples = hu[:: strides[0], :: strides[1], :: strides[2]].astype(np.float32)
    np.clip(samples, *_WINDOW_HU, out=samples)
    step_mm = np.maximum(_GRID_STEP_RATIO * scale_mm, spacing_mm)
    smoothed = _smooth_volume(samples, strides * spacing_mm, step_mm, scale_mm)
    surround = _smooth_volume(smoothed, step_mm, step_mm, _SURROUND_SCALE_RATIO * scale_mm)
    response = smoothed - surround

    indices = _find_axial_extrema(response, surround > _MIN_SURROUND_HU)
    flat_indices = indices @ (flat_strides := np.array(response.strides) // response.itemsize)
    neighbors = response.ravel()[flat_indices[:, None] + _NEIGHBOR_OFFSETS @ flat_strides]
    is_bright = neighbors.argmax(axis=1) == len(_NEIGHBOR_OFFSETS) // 2
    is_extremum = is_bright | (neighbors.argmin(axis=1) == len(_NEIGHBOR_OFFSETS) // 2)
    indices, is_bright = indices[is_extremum], is_bright[is_extremum]
    offsets, curvatures = _refine_minima(
        neighbors[is_extremum] * np.where(is_bright, -1, 1)[:, None]
    )
    selected = np.flatnonzero((curvatures > _MIN_CURVATURE_HU) & (abs(offsets) < 1).all(axis=1))
    selected = selected[np.argsort(-curvatures[selected], kind="stable")[:MAX_KEYPOINTS]]
    return (indices + offsets)[selected] * step_mm, is_bright[selected]


def _smooth_volume(
    values: NDArray[np.float32], spacing_mm: NDArray, step_mm: NDArray, sigma_mm: float
) -> NDArray[np.float32]:
    """Apply a Gaussian filter, and sample the result every `step_mm`."""
    kernels = []
    for size, source_step_mm, target_step_mm in zip(values.shape, spacing_mm, step_mm, strict=True):
        target_count = math.floor((size - 1) * source_step_mm / target_step_mm + 1e-6) + 1
        distances = (
            np.arange(target_count)[:, None] * target_step_mm - np.arange(size) * source_step_mm
        ).astype(np.float32) / np.float32(sigma_mm)
        kernel = np.exp(-0.5 * np.minimum(distances**2, 50))  # subnormal weights would be slow
        kernels.append(kernel / kernel.sum(axis=1, keepdims=True))
    planes = (kernels[0] @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
    return np.ascontiguousarray(kernels[1] @ planes @ kernels[2].T)


def _find_axial_extrema(response: NDArray, mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the interior indices in `mask` at which `response` is extremal along each axis."""
    interior = [slice(1, -1)] * 3
    is_extremum = mask[*interior]
    for axis in range(3):
        lines = np.moveaxis(response[*interior[:axis], :, *interior[axis + 1 :]], axis, 0)
        is_rising = lines[1:] > lines[:-1]
        is_extremum = is_extremum & np.moveaxis(is_rising[1:] != is_rising[:-1], 0, axis)
    return np.transpose(np.unravel_index(np.flatnonzero(is_extremum), is_extremum.shape)) + 1


def _refine_minima(neighbors: NDArray) -> tuple[NDArray, NDArray]:
    """Fit a quadratic to each 3 x 3 x 3 neighborhood, and return its minimum and its curvature.

    The curvature is dominated by the Hessian's smallest eigenvalue, so it is low on edges and
    ridges, along which a position is uncertain.
    """
    offsets = _NEIGHBOR_OFFSETS
    axis_counts = abs(offsets).sum(axis=1)
    gradients = neighbors @ (offsets * (axis_counts == 1)[:, None] / 2)
    stencils = offsets[:, :, None] * offsets[:, None, :] / 4 * (axis_counts == 2)[:, None, None]
    stencils[:, range(3), range(3)] = abs(offsets) * (axis_counts == 1)[:, None]
    stencils[axis_counts == 0] = -2 * np.eye(3)
    hessians = (neighbors @ stencils.reshape(-1, 9)).reshape(-1, 3, 3)
    adjugates = np.cross(hessians[:, [1, 2, 0]], hessians[:, [2, 0, 1]])
    determinants = (adjugates[:, 0] * hessians[:, 0]).sum(axis=1)
    minor_sums = np.trace(adjugates, axis1=1, axis2=2)
    is_convex = (determinants > 0) & (minor_sums > 0)
    steps = (adjugates @ gradients[..., None])[..., 0]
    return (
        -steps / np.where(is_convex, determinants, 1)[:, None],
        determinants / np.where(is_convex, minor_sums, np.inf),
    )


MIN_SIMILARITY = 0.2
_PRIOR_KEYPOINT_COUNT = 20  # lowers the similarity of an overlap with few keypoints
# Lengths are in units of the keypoint's scale.
_MAX_EDGE_ERROR = 0.35
# For each step: the keypoints to align, their tolerance, and the matches required to continue.
_REFINEMENT_STEPS = ((40, 0.6, 6), (96, 0.6, 8), (MAX_KEYPOINTS, 0.6, 8), (MAX_KEYPOINTS, 0.35, 8))
_EDGE_BIN_WIDTH = 1.0
_NEIGHBOR_COUNT = 4
# These keep the time linear in the number of scans, however alike they are.
_MAX_BUCKET_NEIGHBORS = 8
_MAX_CANDIDATES = 8  # for each scan
_MAX_HYPOTHESES = 6  # for each candidate
_EDGES = np.array(list(itertools.combinations(range(4), 2))).T


@dataclass(frozen=True)
class _Keypoints:
    scales_mm: NDArray
    is_bright: NDArray[np.bool_]
    positions_mm: NDArray

    @classmethod
    def from_signature(cls, signature: str) -> Self:
        return cls(*decode_signature(signature))

    def select_scale(self, scale_mm: float) -> _Keypoints:
        mask = self.scales_mm == scale_mm
        return _Keypoints(self.scales_mm[mask], self.is_bright[mask], self.positions_mm[mask])

    def count_in_bounds(self, positions_mm: NDArray) -> int:
        """Count the `positions_mm` in the bounding box of these keypoints."""
        low_mm, high_mm = self.positions_mm.min(axis=0), self.positions_mm.max(axis=0)
        return int(((positions_mm >= low_mm) & (positions_mm <= high_mm)).all(axis=1).sum())

    def build_tetrahedra(self) -> NDArray[np.int16]:
        """Return rows of 4 keypoint indices. Weaker keypoints do not affect a keypoint's rows."""
        distances = _compute_squared_distances(self.positions_mm, self.positions_mm)
        is_eligible = np.tri(len(distances), k=-1, dtype=bool)
        is_eligible &= self.scales_mm[:, None] == self.scales_mm
        distances[~is_eligible] = np.inf
        anchors = np.flatnonzero(is_eligible.sum(axis=1) >= _NEIGHBOR_COUNT)
        if not anchors.size:
            return np.zeros((0, 4), np.int16)
        vertices = [anchors]
        for _ in range(_NEIGHBOR_COUNT):
            vertices.append(distances.argmin(axis=1)[anchors])
            distances[anchors, vertices[-1]] = np.inf
        columns = [(0, *rest) for rest in itertools.combinations(range(1, len(vertices)), 3)]
        return np.transpose(vertices)[:, columns].reshape(-1, 4).astype(np.int16)

    def compute_edge_lengths(self, tetrahedra: NDArray) -> NDArray[np.float32]:
        vertices_mm = self.positions_mm[tetrahedra]
        lengths_mm = np.linalg.norm(vertices_mm[:, _EDGES[0]] - vertices_mm[:, _EDGES[1]], axis=2)
        return (lengths_mm / self.scales_mm[tetrahedra[:, :1]]).astype(np.float32)


def find_matching_pairs(signatures: Sequence[str]) -> list[tuple[int, int]]:
    """Return index pairs of `signatures` that show one patient.

    Among many copies of one scan, the pairs connect all of them but are not exhaustive.
    """
    return [
        pair for pair, similarity in iter_similarities(signatures) if similarity >= MIN_SIMILARITY
    ]


def iter_similarities(signatures: Sequence[str]) -> Iterator[tuple[tuple[int, int], float]]:
    """Yield the index pair and the similarity, from 0 to 1, of each candidate match."""
    scans = [_Keypoints.from_signature(signature) for signature in signatures]
    for (first, second), hypotheses in _iter_candidates(scans):
        similarity = max(
            _compute_similarity(scans[first], scans[second], *vertices) for vertices in hypotheses
        )
        yield (first, second), similarity


def group_linked_items[T: Hashable](items: Iterable[T], links: Iterable[tuple[T, T]]) -> dict[T, T]:
    """Map each of `items` to the first item of its connected component under `links`."""
    indices = {item: index for index, item in enumerate(dict.fromkeys(items))}
    unique_items, parents = list(indices), list(indices.values())

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links:
        first_root, second_root = sorted(find_root(indices[item]) for item in link)
        parents[second_root] = first_root
    return {item: unique_items[find_root(index)] for item, index in indices.items()}


def _iter_candidates(scans: Sequence[_Keypoints]) -> Iterator[tuple[tuple[int, int], NDArray]]:
    """Yield pairs of scans, with congruent tetrahedra as [hypothesis, scan, vertex]."""
    if len(scans) < 2:
        return
    tetrahedra = [scan.build_tetrahedra() for scan in scans]
    lengths = np.concatenate(
        [scan.compute_edge_lengths(rows) for scan, rows in zip(scans, tetrahedra, strict=True)]
    )
    kinds = np.concatenate(
        [
            scan.is_bright[rows] @ 2 ** np.arange(4) + 16 * scan.scales_mm[rows[:, 0]].astype(int)
            for scan, rows in zip(scans, tetrahedra, strict=True)
        ]
    )
    owners = np.repeat(np.arange(len(scans)), list(map(len, tetrahedra)))
    vertices = np.concatenate(tetrahedra)
    bins = np.minimum(lengths / _EDGE_BIN_WIDTH, 255).astype(np.uint8)
    keys = kinds << 48 | bins @ 256 ** np.arange(6)
    order = np.lexsort((lengths.sum(axis=1), keys))
    sorted_keys = keys[order]
    collisions = np.concatenate(
        [
            order[np.flatnonzero(sorted_keys[shift:] == sorted_keys[:-shift])[:, None] + (0, shift)]
            for shift in range(1, _MAX_BUCKET_NEIGHBORS + 1)
        ]
    )
    collisions.sort(axis=1)
    errors = abs(lengths[collisions[:, 0]] - lengths[collisions[:, 1]]).max(axis=1)
    is_valid = (errors < _MAX_EDGE_ERROR) & (np.diff(owners[collisions])[:, 0] > 0)
    collisions, errors = collisions[is_valid], errors[is_valid]
    pair_keys = owners[collisions] @ (len(scans), 1)
    collisions = collisions[np.lexsort((errors, pair_keys))]
    _, starts, vote_counts = np.unique(np.sort(pair_keys), return_index=True, return_counts=True)
    # Chance congruence is rarer among large tetrahedra, so their votes weigh more.
    votes = np.add.reduceat(lengths[collisions[:, 0]].mean(axis=1) ** 2, starts)
    candidate_counts = [0] * len(scans)
    for index in np.argsort(-votes, kind="stable"):
        first, second = owners[collisions[starts[index]]].tolist()
        if min(candidate_counts[first], candidate_counts[second]) < _MAX_CANDIDATES:
            candidate_counts[first] += 1
            candidate_counts[second] += 1
            hypotheses = collisions[starts[index] :][: min(vote_counts[index], _MAX_HYPOTHESES)]
            yield (first, second), vertices[hypotheses]


def _compute_similarity(
    first: _Keypoints, second: _Keypoints, first_indices: NDArray, second_indices: NDArray
) -> float:
    """Return the fraction of keypoints that coincide in the overlap, given congruent tetrahedra."""
    scale_mm = first.scales_mm[first_indices[0]]
    source_mm, target_mm = first.positions_mm[first_indices], second.positions_mm[second_indices]
    first, second = first.select_scale(scale_mm), second.select_scale(scale_mm)
    nearest_indices = _compute_squared_distances(first.positions_mm, source_mm[:1])[:, 0].argsort()
    # The first isometry is accurate only near the tetrahedron, so the region grows in steps.
    for keypoint_count, tolerance, min_match_count in _REFINEMENT_STEPS:
        source_center_mm, target_center_mm = source_mm.mean(axis=0), target_mm.mean(axis=0)
        left, _, right = np.linalg.svd(
            (source_mm - source_center_mm).T @ (target_mm - target_center_mm)
        )
        rotation = left @ right  # or a reflection, as after an export with a wrong orientation
        indices = nearest_indices[:keypoint_count]
        moved_mm = (first.positions_mm[indices] - source_center_mm) @ rotation + target_center_mm
        distances = _compute_squared_distances(moved_mm, second.positions_mm)
        counterparts = distances.argmin(axis=1)
        is_match = (distances.min(axis=1) < (tolerance * scale_mm) ** 2) & (
            first.is_bright[indices] == second.is_bright[counterparts]
        )
        if (match_count := int(is_match.sum())) < min_match_count:
            return 0.0
        source_mm = first.positions_mm[indices[is_match]]
        target_mm = second.positions_mm[counterparts[is_match]]
    restored_mm = (second.positions_mm - target_center_mm) @ rotation.T + source_center_mm
    overlap_count = min(second.count_in_bounds(moved_mm), first.count_in_bounds(restored_mm))
    # The tetrahedron's 4 vertices coincide by construction.
    return (match_count - 4) / (max(overlap_count, match_count) + _PRIOR_KEYPOINT_COUNT)


def _compute_squared_distances(first_mm: NDArray, second_mm: NDArray) -> NDArray:
    distances = first_mm @ (-2 * second_mm.T)
    distances += (first_mm**2).sum(axis=1)[:, None]
    distances += (second_mm**2).sum(axis=1)
    return np.asarray(distances)
