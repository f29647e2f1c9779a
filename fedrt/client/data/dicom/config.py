"""The [dicom] table of site.toml."""

from typing import Annotated

from pydantic import AfterValidator, Field

from fedrt.shared.config.settings import (
    STRING_TO_LIST_VALIDATOR,
    SettingsTable,
    create_choice_validator,
    normalize_name,
)

ROI_TYPES = ("ORGAN", "EXTERNAL", "AVOIDANCE", "CONTROL", "CAVITY", "GTV", "CTV", "PTV", "SUPPORT")


def _validate_phrase(phrase: str) -> str:
    if not normalize_name(phrase):
        raise ValueError(f"{phrase!r} would match everything. Use a letter or digit.")
    return phrase


Phrases = Annotated[
    tuple[Annotated[str, AfterValidator(_validate_phrase)], ...], STRING_TO_LIST_VALIDATOR
]


class DicomConfig(SettingsTable):
    """Site-specific settings for reading DICOM exports and writing RTSTRUCTs."""

    patient_id: Annotated[str, create_choice_validator("header", "folder")] = Field(
        default="header",
        description="Whether patients are identified by DICOM header or by top-level directory.",
    )
    ct: Phrases = Field(
        default=(),
        description="Phrases in a series' manufacturer, model, station or description that mark a "
        "CT.",
    )
    cbct: Phrases = Field(
        default=(),
        description="Phrases in the same attributes that mark a CBCT, unless `ct` also matches.",
    )
    reference: Phrases = Field(
        default=(),
        description="Phrases in the series description that mark a CT deformed to a CBCT.",
    )
    structure_set: Annotated[str, create_choice_validator("only", "newest", "approved")] = Field(
        default="only",
        description="Which structure set to use: the only one, the newest or the approved one.",
    )
    structure_set_label: Phrases = Field(
        default=(),
        description="Phrases of which a structure set's label, name or file name must contain one.",
    )
    interpolate: bool = Field(
        default=False,
        description="Whether to interpolate the slices that a structure's contours skip.",
    )
    holes: Annotated[str, create_choice_validator("keyhole", "nested", "xor")] = Field(
        default="keyhole", description="How holes are encoded in predicted contours."
    )
    roi_types: dict[str, Annotated[str, create_choice_validator(*ROI_TYPES)]] = Field(
        default_factory=dict,
        description="The ROI type written for a structure, by the site's name; most default to "
        "`ORGAN`.",
    )


def contains_any_phrase(text: str, phrases: tuple[str, ...]) -> bool:
    """Return whether `text` contains any of `phrases`, ignoring case and separators."""
    return any(normalize_name(phrase) in normalize_name(text) for phrase in phrases)
