"""Paint the male and female pelvis. The origin is midway between the femoral heads."""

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

FAT_PLANE_MM = 4.0
ANUS_Z_MM = -62.0


def paint_male_pelvis(
    canvas: PhantomCanvas, site_profile: PhantomSiteProfile
) -> dict[str, ScalarField]:
    """Paint a patient, and return the contours in the site's contouring style."""
    patient_rng = canvas.patient_rng
    prostate = canvas.create_ellipsoid(
        (0, -10, -34), patient_rng.uniform(0.92, 1.12, 3) * (26, 22, 24)
    )
    tip = patient_rng.uniform(-3, 3, 3) + np.array((32, 21, 12))
    vesicles = canvas.create_capsule(
        (9, 12, -4), tip, patient_rng.uniform(10.5, 11.5), mirrored=True
    )
    vesicles = subtract_shapes(vesicles, prostate, gap_mm=2)
    contours = _paint_pelvis(
        canvas, site_profile, unite_shapes(prostate, vesicles), bladder_floor_mm=-14
    )
    canvas.paint_organ(vesicles, patient_rng.normal(32, 4))
    canvas.paint_organ(prostate, patient_rng.normal(44, 4) + site_profile.scanner.contrast_hu / 5)
    margin_mm = site_profile.contouring_style.prostate_margin_mm
    return contours | {"Prostate": prostate - margin_mm, "SeminalVes": vesicles}


def paint_female_pelvis(
    canvas: PhantomCanvas, site_profile: PhantomSiteProfile
) -> dict[str, ScalarField]:
    """Paint a patient, and return the contours in the site's contouring style."""
    patient_rng = canvas.patient_rng
    isthmus = (0, 14, 10)
    fundus = (
        patient_rng.uniform(-14, 14),
        patient_rng.uniform(-16, 0),
        patient_rng.uniform(36, 44),
    )
    uterus = unite_shapes(
        canvas.create_capsule((0, 14, -10), isthmus, 15),
        canvas.create_capsule(isthmus, fundus, 18),
        canvas.create_ellipsoid(fundus, patient_rng.uniform(0.9, 1.15, 3) * (29, 24, 23)),
    )
    vagina = subtract_shapes(canvas.create_ellipsoid((0, 6, -46), (17, 7, 30)), uterus)
    contours = _paint_pelvis(
        canvas, site_profile, unite_shapes(uterus, vagina), bladder_floor_mm=-38
    )
    canvas.paint_organ(vagina, MUSCLE_HU)
    canvas.paint_organ(uterus, patient_rng.normal(46, 4) + site_profile.scanner.contrast_hu / 5)
    return contours | {"Uterus": uterus}


def _paint_pelvis(
    canvas: PhantomCanvas,
    site_profile: PhantomSiteProfile,
    genitals: ScalarField,
    *,
    bladder_floor_mm: float,
) -> dict[str, ScalarField]:
    """Paint the anatomy common to both sexes. Bladder and rectum exclude `genitals`."""
    cavity = _paint_body_wall(canvas, site_profile)
    bones = _create_bones(canvas)

    filling = site_profile.population.bladder_filling * canvas.scan_rng.uniform(0.7, 1.4)
    radii = filling ** (1 / 3) * canvas.patient_rng.uniform(0.92, 1.08, 3) * (40, 32, 31)
    bladder = canvas.create_ellipsoid((0, -32, bladder_floor_mm + radii[2]), radii)
    bladder = subtract_shapes(bladder, genitals, bones, gap_mm=FAT_PLANE_MM)
    rectosigmoid = subtract_shapes(_create_rectosigmoid(canvas), genitals, gap_mm=FAT_PLANE_MM)

    _paint_small_bowel(
        canvas, subtract_shapes(cavity + 5, bladder, rectosigmoid, genitals, gap_mm=6)
    )
    vessels = canvas.create_capsule((62, -58, -50), (58, -24, 90), 7, mirrored=True)
    canvas.paint_organ(vessels, BLOOD_HU + site_profile.scanner.contrast_hu)
    canvas.paint_organ(rectosigmoid, 34 + 10 * canvas.sample_noise_field(canvas.scan_rng, 12))
    canvas.paint_shape(
        intersect_shapes(rectosigmoid + 7, 9 - 10 * canvas.sample_noise_field(canvas.scan_rng, 16)),
        AIR_HU,
    )
    canvas.paint_organ(bladder, 32)
    canvas.paint_shape(bladder + 3, canvas.scan_rng.normal(FLUID_HU, 4))
    canvas.paint_bone(bones)

    top_mm = site_profile.contouring_style.rectum_top_mm + canvas.patient_rng.normal(0, 2)
    return {
        "Bladder": bladder,
        "Rectum": intersect_shapes(rectosigmoid, canvas.z - top_mm, ANUS_Z_MM - canvas.z),
    }


def _paint_body_wall(canvas: PhantomCanvas, site_profile: PhantomSiteProfile) -> ScalarField:
    """Paint skin, fat and muscle, and return the cavity that they enclose."""
    girth = site_profile.population.girth * canvas.patient_rng.uniform(0.96, 1.04)
    body = canvas.create_loft([(0, 0, 4, 158 * girth, 102 * girth)], superellipse_exponent=2.6)
    muscles = canvas.create_loft([(-80, 0, 6, 138, 76), (0, 0, 4, 136, 84), (80, 0, 2, 126, 84)])
    cavity = canvas.create_loft(
        [(-80, 0, 16, 30, 42), (-40, 0, 8, 44, 60), (0, 0, 4, 58, 74), (80, 0, -4, 84, 72)],
        superellipse_exponent=2.5,
    )
    canvas.paint_shape(body, 0)
    canvas.paint_shape(body + 3, FAT_HU + 6 * canvas.sample_noise_field(canvas.patient_rng, 20))
    muscle_texture = canvas.sample_noise_field(canvas.patient_rng, 14)
    canvas.paint_shape(muscles, MUSCLE_HU - 8 + 12 * muscle_texture)
    canvas.paint_shape(
        intersect_shapes(np.abs(canvas.create_ellipsoid((0, -10, 0), (112, 68, 200))) - 1, muscles),
        -60,
    )
    canvas.paint_shape(cavity, FAT_HU + 10 + 8 * muscle_texture)
    return cavity


def _create_bones(canvas: PhantomCanvas) -> ScalarField:
    femoral_head = canvas.create_ellipsoid((88, 0, -4), (22, 22, 22), mirrored=True)
    femur = unite_shapes(
        femoral_head,
        canvas.create_capsule((88, 0, -4), (120, 10, -36), 14, mirrored=True),
        canvas.create_capsule((120, 10, -36), (112, 4, -110), 15, mirrored=True),
    )
    hip = unite_shapes(
        canvas.create_ellipsoid((78, 2, 6), (17, 38, 36), mirrored=True),
        canvas.create_ellipsoid((94, 14, 72), (11, 52, 56), mirrored=True),
        canvas.create_capsule((7, -60, -34), (68, -30, -2), 9, mirrored=True),
        canvas.create_capsule((7, -60, -40), (56, 30, -68), 7, mirrored=True),
        canvas.create_capsule((72, 26, -6), (58, 34, -64), 12, mirrored=True),
    )
    sacrum = unite_shapes(
        canvas.create_capsule((0, 76, -14), (0, 86, 30), 6),
        canvas.create_ellipsoid((0, 82, 66), (42, 11, 46)),
    )
    return unite_shapes(femur, subtract_shapes(hip, femur, gap_mm=3), sacrum)


def _create_rectosigmoid(canvas: PhantomCanvas) -> ScalarField:
    lateral_offset_mm = canvas.patient_rng.normal(0, 3)
    half_width_mm = canvas.scan_rng.uniform(16, 21)
    return canvas.create_loft(
        [
            (-80, 0, 34, 8, 8),
            (-58, 0, 30, 13, 13),
            (-28, lateral_offset_mm / 2, 37, half_width_mm, half_width_mm - 1),
            (8, lateral_offset_mm, 52, half_width_mm + 1, half_width_mm - 1),
            (42, lateral_offset_mm + 3, 50, half_width_mm - 2, half_width_mm - 3),
            (80, lateral_offset_mm + 28, 30, 13, 13),
        ]
    )


def _paint_small_bowel(canvas: PhantomCanvas, free_space: ScalarField) -> None:
    """Paint bowel loops with the same HU as the bladder and rectum."""
    free_space = intersect_shapes(free_space, 22 - canvas.z)
    for hu in (FLUID_HU, 34, FLUID_HU):
        loop_field = np.hypot(
            canvas.sample_noise_field(canvas.scan_rng, 26),
            canvas.sample_noise_field(canvas.scan_rng, 26),
        )
        loops = intersect_shapes(free_space, 20 * loop_field - 14)
        canvas.paint_organ(loops, hu)
    canvas.paint_shape(
        intersect_shapes(loops + 4, 4 - 10 * canvas.sample_noise_field(canvas.scan_rng, 16)), AIR_HU
    )
