"""Population, scanner and contouring profiles of the four phantom sites."""

from collections.abc import Mapping
from typing import NamedTuple


class PopulationProfile(NamedTuple):
    """Scale factors from the atlas to a site's typical patient."""

    girth: float
    breast_volume: float
    bladder_filling: float


class CtScannerProfile(NamedTuple):
    pixel_spacing_factor: float  # multiplies the preset's in-plane spacing
    slice_spacing_factor: float  # multiplies the preset's slice spacing
    noise_hu: float
    blur_mm: float
    offset_hu: float
    contrast_hu: float  # enhancement of blood by contrast medium


class ContouringStyle(NamedTuple):
    """A site's convention for borders that are not visible in the image."""

    rectum_top_mm: float  # above the femoral heads
    prostate_margin_mm: float
    breast_margin_mm: float  # into the fat around the gland


class LinacProfile(NamedTuple):
    """A site's scanner and anatomy in a CBCT-to-CT study."""

    cbct_profile_name: str
    anatomy: str


class PhantomSiteProfile(NamedTuple):
    name: str
    patient_count: int
    population: PopulationProfile
    scanner: CtScannerProfile
    contouring_style: ContouringStyle
    linac: LinacProfile
    adapts_plans: bool = False  # recontours the female pelvis during treatment
    dicom_roi_names: Mapping[str, str] | None = None  # if set, the site exports DICOM


ITALIAN_ROI_NAMES = {
    "Breast_L": "Mammella sx",
    "Breast_R": "Mammella dx",
    "Heart": "Cuore",
    "Bladder": "Vescica",
    "Rectum": "Retto",
    "Uterus": "Utero",
    "Prostate": "Prostata",
    "SeminalVes": "Vescicole seminali",
}

SITE_PROFILES = (
    PhantomSiteProfile(
        "clinic-a",
        patient_count=18,
        population=PopulationProfile(girth=1.0, breast_volume=1.0, bladder_filling=1.0),
        scanner=CtScannerProfile(
            pixel_spacing_factor=1.0,
            slice_spacing_factor=1.0,
            noise_hu=10,
            blur_mm=1.5,
            offset_hu=0,
            contrast_hu=0,
        ),
        contouring_style=ContouringStyle(
            rectum_top_mm=45, prostate_margin_mm=0.0, breast_margin_mm=0
        ),
        linac=LinacProfile(cbct_profile_name="obi", anatomy="breast"),
    ),
    PhantomSiteProfile(
        "clinic-b",
        patient_count=14,
        population=PopulationProfile(girth=1.07, breast_volume=1.3, bladder_filling=0.75),
        scanner=CtScannerProfile(
            pixel_spacing_factor=1.04,
            slice_spacing_factor=0.9,
            noise_hu=16,
            blur_mm=1.0,
            offset_hu=8,
            contrast_hu=0,
        ),
        contouring_style=ContouringStyle(
            rectum_top_mm=30, prostate_margin_mm=0.0, breast_margin_mm=7
        ),
        linac=LinacProfile(cbct_profile_name="obi", anatomy="breast"),
    ),
    PhantomSiteProfile(
        "clinic-c",
        patient_count=12,
        population=PopulationProfile(girth=0.94, breast_volume=0.75, bladder_filling=1.45),
        scanner=CtScannerProfile(
            pixel_spacing_factor=0.94,
            slice_spacing_factor=1.1,
            noise_hu=8,
            blur_mm=2.2,
            offset_hu=-8,
            contrast_hu=0,
        ),
        contouring_style=ContouringStyle(
            rectum_top_mm=45, prostate_margin_mm=2.0, breast_margin_mm=-3
        ),
        linac=LinacProfile(cbct_profile_name="xvi", anatomy="male-pelvis"),
        adapts_plans=True,
    ),
    PhantomSiteProfile(
        "clinic-d",
        patient_count=11,
        population=PopulationProfile(girth=1.02, breast_volume=1.1, bladder_filling=1.15),
        scanner=CtScannerProfile(
            pixel_spacing_factor=0.98,
            slice_spacing_factor=1.0,
            noise_hu=13,
            blur_mm=1.8,
            offset_hu=3,
            contrast_hu=60,
        ),
        contouring_style=ContouringStyle(
            rectum_top_mm=56, prostate_margin_mm=-0.5, breast_margin_mm=0
        ),
        linac=LinacProfile(cbct_profile_name="xvi", anatomy="female-pelvis"),
        adapts_plans=True,
        dicom_roi_names=ITALIAN_ROI_NAMES,
    ),
)
