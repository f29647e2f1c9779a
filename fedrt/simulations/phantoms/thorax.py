"""Paint a supine female thorax. The origin is at nipple level."""

import numpy as np

from fedrt.client.data.case import AIR_HU
from fedrt.simulations.phantoms.canvas import (
    BLOOD_HU,
    FAT_HU,
    FLUID_HU,
    MUSCLE_HU,
    PhantomCanvas,
    ScalarField,
    intersect_shapes,
    subtract_shapes,
    unite_shapes,
)
from fedrt.simulations.phantoms.site_profiles import PhantomSiteProfile

LUNG_HU = -780
GLAND_HU = 25
SKIN_THICKNESS_MM = 4.0
RIB_PITCH_MM = 30.0


def paint_thorax(canvas: PhantomCanvas, site_profile: PhantomSiteProfile) -> dict[str, ScalarField]:
    """Paint a patient, and return the contours in the site's contouring style."""
    patient_rng = canvas.patient_rng
    chest_wall = canvas.create_loft(
        [(-100, 0, 24, 138, 92), (20, 0, 24, 140, 94), (100, 0, 28, 136, 80)],
        superellipse_exponent=2.5,
    )
    fat_mm = 12 + 70 * (site_profile.population.girth * patient_rng.uniform(0.96, 1.04) - 1)
    volume_factor = site_profile.population.breast_volume * patient_rng.uniform(0.75, 1.3)
    breasts = {
        name: canvas.create_ellipsoid(
            (side * patient_rng.uniform(78, 86), -54, patient_rng.uniform(-6, 6)),
            volume_factor ** (1 / 3) * patient_rng.uniform(0.95, 1.05, 3) * (58, 56, 62),
        )
        for name, side in (("Breast_L", 1), ("Breast_R", -1))
    }
    glands = unite_shapes(*breasts.values())
    body = unite_shapes(chest_wall - SKIN_THICKNESS_MM - fat_mm, glands - SKIN_THICKNESS_MM)

    canvas.paint_shape(body, 10)
    canvas.paint_shape(
        body + SKIN_THICKNESS_MM, FAT_HU + 8 * canvas.sample_noise_field(patient_rng, 20)
    )
    density = np.clip(
        patient_rng.uniform(0.2, 0.5) + 0.25 * canvas.sample_noise_field(patient_rng, 12), 0, 1
    )
    canvas.paint_shape(
        subtract_shapes(glands + 3, chest_wall, gap_mm=3), FAT_HU + density * (GLAND_HU - FAT_HU)
    )
    canvas.paint_shape(chest_wall, MUSCLE_HU + 8 * canvas.sample_noise_field(patient_rng, 14))
    heart = _paint_viscera(canvas, site_profile, chest_wall + 17)
    canvas.paint_bone(_create_bones(canvas, chest_wall))

    margin_mm = site_profile.contouring_style.breast_margin_mm
    fat = subtract_shapes(body + SKIN_THICKNESS_MM, chest_wall)
    return {name: intersect_shapes(breast - margin_mm, fat) for name, breast in breasts.items()} | {
        "Heart": heart
    }


def _paint_viscera(
    canvas: PhantomCanvas, site_profile: PhantomSiteProfile, cavity: ScalarField
) -> ScalarField:
    """Fill the rib cage, and return the heart."""
    patient_rng = canvas.patient_rng
    blood_hu = BLOOD_HU + site_profile.scanner.contrast_hu
    heart_center = patient_rng.uniform(-6, 6, 3) + np.array((20, 2, -12))
    heart = intersect_shapes(
        canvas.create_ellipsoid(heart_center, patient_rng.uniform(0.9, 1.1, 3) * (60, 47, 50)),
        cavity,
    )
    dome_mm = canvas.scan_rng.uniform(-10, 10) - 110
    liver = intersect_shapes(canvas.create_ellipsoid((-52, 24, dome_mm), (84, 82, 68)), cavity)
    stomach = intersect_shapes(canvas.create_ellipsoid((66, 34, dome_mm), (58, 62, 48)), cavity)
    vessels = unite_shapes(
        canvas.create_capsule((20, 62, -120), (18, 58, 70), 12),
        canvas.create_capsule((18, 58, 70), (-4, 6, 74), 13),
        canvas.create_capsule((-4, 6, 74), (0, 0, 20), 15),
        canvas.create_capsule((-28, 16, 110), (-26, 14, 20), 9),
    )
    canvas.paint_shape(cavity, LUNG_HU + 45 * canvas.sample_noise_field(patient_rng, 10))
    canvas.paint_shape(intersect_shapes(np.abs(canvas.x) - 20, cavity - 4), FAT_HU)
    canvas.paint_shape(liver, 52 + site_profile.scanner.contrast_hu / 2)
    canvas.paint_shape(stomach, FLUID_HU + 20)
    canvas.paint_shape(intersect_shapes(stomach + 10, canvas.y - 10), AIR_HU)
    canvas.paint_organ(vessels, blood_hu)
    canvas.paint_shape(canvas.create_capsule((0, 38, 55), (0, 34, 120), 8), AIR_HU)
    canvas.paint_organ(heart, BLOOD_HU + site_profile.scanner.contrast_hu / 4)
    canvas.paint_shape(heart + 12, blood_hu)
    return heart


def _create_bones(canvas: PhantomCanvas, chest_wall: ScalarField) -> ScalarField:
    height_mm = canvas.z - 0.3 * canvas.y  # ribs slope down towards the front
    rib_bands = np.abs(height_mm % RIB_PITCH_MM - RIB_PITCH_MM / 2) - 6
    shell = np.abs(chest_wall + 12) - 4
    return unite_shapes(
        intersect_shapes(shell, rib_bands),
        intersect_shapes(shell - 1, np.abs(canvas.x) - 14, canvas.y, -50 - canvas.z),
        canvas.create_capsule((0, 82, -150), (0, 78, 150), 17),
    )
