"""A similarity measure that tells whether two aligned scans show the same patient.

A smooth deformation can align the skin, lungs and coarse skeleton of any two patients, but it
cannot reproduce detail finer than its own resolution. Bone has such detail even in a noisy CBCT,
and unlike soft tissue, it does not change with bowel gas or organ filling.
"""

import numpy as np
from scipy import ndimage

from fedrt.client.tasks.cbct_to_ct.registration.pyramid import RegistrationImage
from fedrt.client.tasks.cbct_to_ct.registration.rigid import correlate_contrasts

_DETAIL_SIGMA_VOXELS = 0.7  # of the high-pass filter
_DETAIL_NOISE_FLOOR = 0.01  # of soft tissue
_MIN_TISSUE_DENSITY = 0.6  # of soft tissue
_MIN_BONE_DENSITY = 1.15  # of soft tissue
_AIR_CLEARANCE_MM = 6  # excludes air-tissue edges, which deformation aligns in any pair
_BONE_FRACTION = 0.15  # of the interior tissue, including the voxels adjacent to bone


def compute_bone_correlation(
    cbct: RegistrationImage, deformed_ct: RegistrationImage
) -> float | None:
    """Correlate fine detail around the densest tissue of `deformed_ct`, on the grid of `cbct`.

    Returns:
        The correlation, or None if the overlap contains no bone, as in a water phantom.
    """
    deformed_ct = deformed_ct.intersect_valid_mask(cbct)
    clearance_voxels = np.rint(np.divide(_AIR_CLEARANCE_MM, cbct.grid.spacing_mm)).astype(int)
    interior_mask = ndimage.minimum_filter(deformed_ct.valid_mask, 3) & ndimage.minimum_filter(
        deformed_ct.density > _MIN_TISSUE_DENSITY, 2 * clearance_voxels.clip(1) + 1
    )
    if not (deformed_ct.density[interior_mask] > _MIN_BONE_DENSITY).any():
        return None
    peak_density = ndimage.maximum_filter(deformed_ct.density, 3)
    peak_threshold = np.quantile(peak_density[interior_mask], 1 - _BONE_FRACTION)
    bone_mask = interior_mask & (peak_density >= peak_threshold)
    cbct_detail, ct_detail = (
        image.compute_local_contrast(_DETAIL_SIGMA_VOXELS, _DETAIL_NOISE_FLOOR)[bone_mask]
        for image in (cbct.intersect_valid_mask(deformed_ct), deformed_ct)
    )
    return correlate_contrasts(cbct_detail, ct_detail)
