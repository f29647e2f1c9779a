"""Infer modalities, roles and structure names from file and directory names."""

import re
from pathlib import Path
from urllib.parse import unquote

from fedrt.client.data.case import Modality
from fedrt.client.data.structure_names import split_words
from fedrt.client.data.volumes.header import get_volume_stem
from fedrt.shared.config.settings import normalize_name

SYNTHETIC_CT_STEM = "synthetic_ct"

IMAGE_WORDS = {
    "ct",
    "cbct",
    "pct",
    "planct",
    "planningct",
    "image",
    "img",
    "imaging",
    "scan",
    "volume",
}
SESSION_WORDS = {
    *("plan", "planning", "replan", "sim", "week", "day", "fraction", "fx", "pre", "post"),
    *("prone", "supine"),
}
_DOSE_WORDS = {"dose", "doses", "rtdose"}
NON_CT_WORDS = _DOSE_WORDS | {"mr", "mri", "pet", "suv", "dvf"}
_MASK_WORDS = {"mask", "masks", "seg", "segs", "segmentation", "segmentations", "label", "labels"}
_MASK_DIRECTORY_NAMES = _MASK_WORDS | {
    "structures",
    "structs",
    "contours",
    "rois",
    "rtstruct",
    "oars",
}
_MASK_SERIES_PATTERN = re.compile(r"(?:RTSTRUCT|SEG)_(?:CT|(?:Series-?)?[\d.]+)")  # med-imagetools
_MASK_AFFIX_PATTERN = re.compile(
    r"(?i)^(?:{0})[ _.-]|[ _.-](?:{0})$".format("|".join(sorted(_MASK_WORDS)))
)
_ROLE_AFFIX_PATTERN = re.compile(
    r"(?i)^(?:{0})(?:[ _.-]|(?=\d))|[ _.-](?:{0})$".format(
        "|".join(sorted(IMAGE_WORDS | _MASK_WORDS))
    )
)


def is_image_name(name: str, patient: str = "") -> bool:
    """Accept `ct`, `CBCT_week2` and, for patient `pt7`, `pt7` and `pt7_image`, but not `GTV_CT`."""
    words = extract_keywords(strip_patient_id(name, patient))
    return normalize_name(name) == normalize_name(patient) or bool(
        words & IMAGE_WORDS and words <= IMAGE_WORDS | SESSION_WORDS
    )


def is_mask_name(name: str) -> bool:
    return bool(extract_keywords(name) & _MASK_WORDS)


def is_body_mask_name(name: str, patient: str) -> bool:
    """Accept a plain `mask`, which is SynthRAD's body outline."""
    return normalize_name(strip_patient_id(name, patient)) == "mask"


def is_reference_name(name: str, patient: str) -> bool:
    return normalize_name(strip_patient_id(name, patient)) == "reference"


def is_synthetic_ct_name(name: str) -> bool:
    return normalize_name(name) == normalize_name(SYNTHETIC_CT_STEM)


def is_dose_name(name: str) -> bool:
    return bool(extract_keywords(name) & _DOSE_WORDS)


def is_non_ct_name(name: str) -> bool:
    """Return whether `name` indicates a dose, an MR or another non-CT volume."""
    return bool(extract_keywords(name) & NON_CT_WORDS)


def is_ct_name(name: str) -> bool:
    return bool(extract_keywords(name) & {"ct", "cbct"})


def is_mask_directory_name(name: str) -> bool:
    return normalize_name(name) in _MASK_DIRECTORY_NAMES or bool(
        _MASK_SERIES_PATTERN.fullmatch(name)
    )


def is_image_directory_name(name: str) -> bool:
    is_series = re.fullmatch(r"CT_(?:Series-?)?[\d.]{5,}", name)  # med-imagetools
    return bool(is_series) or normalize_name(name) in IMAGE_WORDS | {"images"}


def has_digit(name: str) -> bool:
    return any(char.isdecimal() for char in name)


def join_label(*parts: str) -> str:
    return "_".join(filter(None, parts))


def parse_structure_name(path: Path, patient: str) -> str:
    """Decode the file stem, and strip the patient id and affixes such as `mask_`."""
    return _MASK_AFFIX_PATTERN.sub("", strip_patient_id(unquote(get_volume_stem(path)), patient))


def strip_role_affix(name: str) -> str:
    """Return what an image's name shares with its label file's: `7` for `img7` and `7_seg`."""
    return _ROLE_AFFIX_PATTERN.sub("", name)


def infer_modality(*names: str) -> Modality:
    return (
        "CBCT" if any(re.search("cbct|conebeam", normalize_name(name)) for name in names) else "CT"
    )


def strip_patient_id(name: str, patient: str) -> str:
    return re.sub(rf"(?i)^{re.escape(patient)}[ _.-]|[ _.-]{re.escape(patient)}$", "", name)


def extract_keywords(name: str) -> set[str]:
    words = {word for word in split_words(name) if not word.isdecimal()}
    return words - _DOSE_WORDS if "low" in words else words  # a low-dose CT is not a dose
