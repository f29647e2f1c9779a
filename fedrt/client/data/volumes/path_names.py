"""Interpret path components as the names of patients, of their scans, or of groups of patients."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import unquote

from fedrt.client.data.case import AMBIGUOUS_PATIENT_CODE, DataIssue
from fedrt.client.data.structure_names import split_words
from fedrt.client.data.volumes import naming
from fedrt.shared.config.settings import normalize_name

_PATIENT_WORDS = {
    *("p", "pt", "pat", "patient", "participant", "sub", "subj", "subject", "case"),
    *("id", "anon", "mrn"),
}
_SITE_WORDS = {"site", "center", "centre", "hospital", "clinic", "institution", "institute"}
_SPLIT_WORDS = {"train", "training", "val", "validation", "test", "testing"}
_GROUP_WORDS = {
    *_SITE_WORDS,
    *_SPLIT_WORDS,
    *("set", "subset", "batch", "part", "group", "cohort", "fold", "dataset", "task", "year"),
    *("region", "export", "patients", "subjects", "cases"),
}
# Numbered, these denote a time point. `scan_1` and `ct_1` may instead be patient ids.
_TIME_POINT_WORDS = {
    *naming.SESSION_WORDS,
    *("phase", "ph", "frame", "fr", "frac", "session", "ses", "visit", "timepoint", "tp", "time"),
    *("month", "wk", "run", "baseline", "followup", "follow", "up", "fu", "rescan", "repeat"),
    *("boost", "inhale", "exhale", "insp", "exp", "dibh", "fb", "arterial", "venous", "portal"),
    *("delayed", "native", "contrast", "noncontrast", "preop", "postop"),
}
_SCAN_WORDS = {
    *naming.IMAGE_WORDS,
    *naming.NON_CT_WORDS,
    *_TIME_POINT_WORDS,
    *("series", "study", "exam", "acq", "recon", "t", "d", "dct", "anat", "nifti", "nii", "nrrd"),
    *("images", "rtstruct"),
}

_YEAR = r"(?:19[89]\d|20[0-4]\d)"
_MONTH, _DAY = "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = (
    rf"(?:{_YEAR}[_.-]?{_MONTH}[_.-]?{_DAY}(?:[ T_-]?\d{{6}})?|[0-3]\d[_.-][0-3]\d[_.-]{_YEAR})"
    r"(?!\d)"
)
_DATE_OR_UID_PATTERN = re.compile(rf"{_DATE}|\d(?:\.\d+){{4}}")
_SCAN_SUFFIX = (
    rf"[ _.-]{_DATE}"
    r"|_(?:ses|run|acq|rec|ce)-[a-z0-9]+"  # BIDS entities
    rf"|[ _.-]?(?:{'|'.join(sorted(_TIME_POINT_WORDS))})(?:[ _-]?\d{{1,3}}%?)?(?!\d)"
    rf"|[ _.-](?:{'|'.join(sorted(naming.IMAGE_WORDS))}|4dct|series|t)(?:[ _-]?\d\d?)?(?!\d)"
)
_ID_AND_SUFFIXES_PATTERN = re.compile(
    rf"(?i)(sub-[a-z0-9]+(?=_|$)|.*?\d)((?:{_SCAN_SUFFIX}){{0,6}})(?:_0000)?"
)


def split_patient_and_label(name: str) -> tuple[str, str]:
    """Split `pt7_cbct2` into `pt7` and `cbct2`, so that it is in the same fold as `pt7_ct`."""
    name = unquote(name)  # reverses `encode_file_name`
    match = _ID_AND_SUFFIXES_PATTERN.fullmatch(name)
    if not match or (match[2] and is_group_name(match[1]) and count_id_digits(match[1]) < 2):
        return name, ""  # `set1_scan_01` is the first patient of a set
    return match[1], match[2].lstrip(" _.-")


def is_patient_name(name: str) -> bool:
    """Accept names such as `pt_7`, `Case12` and `sub-ab`, which can only be patient ids."""
    words = naming.extract_keywords(patient := split_patient_and_label(name)[0])
    return bool(re.fullmatch("sub-[a-zA-Z0-9]+", patient)) or (
        naming.has_digit(patient) and bool(words) and words <= _PATIENT_WORDS
    )


def is_identifier(name: str) -> bool:
    """Accept `1234` and `HN01`. Shorter numbers count scans as often as patients."""
    return count_id_digits(name) >= (2 if naming.extract_keywords(name) else 3)


def is_scan_name(name: str) -> bool:
    """Accept `CT_1`, `week2`, `ses-pre`, and names that begin with a date or a UID."""
    words = naming.extract_keywords(name)
    return bool(
        (words and words <= _SCAN_WORDS)
        or name.startswith("ses-")
        or _DATE_OR_UID_PATTERN.match(name)
    )


def is_time_point_name(name: str) -> bool:
    return is_scan_name(name) and bool(
        naming.extract_keywords(name) & _TIME_POINT_WORDS or _DATE_OR_UID_PATTERN.match(name)
    )


def is_date_name(name: str) -> bool:
    return bool(re.fullmatch(_DATE, name))


def is_year_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{_YEAR}(?:[_-](?:{_MONTH}|[Qq][1-4]))?", name))


def is_group_name(name: str) -> bool:
    """Accept `set_1`, `SiteA` and `training data`, but not `site1_007`, which is a patient."""
    return bool(naming.extract_keywords(name) & _GROUP_WORDS) and (
        sum(map(str.isdecimal, split_words(name))) < 2
    )


def is_site_name(name: str) -> bool:
    return bool(naming.extract_keywords(name) & _SITE_WORDS)


def is_collection_name(name: str) -> bool:
    """Accept names such as `train`, which never denote a patient."""
    return normalize_name(name) in {*_SPLIT_WORDS, "images", "imagests"}


def are_respiratory_phases(names: Collection[str]) -> bool:
    """Accept names that differ only in a percentage of the breathing cycle: `p0`, `p10`, `p50`."""
    matches = [re.fullmatch(r"(.*?)(?<!\d)(0{1,3}|0?[1-9]0)\D*", name) for name in names]
    phases = {int(match[2]) for match in matches if match}
    return (
        all(matches)
        and len({match[1] for match in matches if match}) == 1
        and (len(phases) > (1 if 0 in phases else 2))
    )


def are_scans_of_one_patient(names: Collection[str]) -> bool:
    """Accept `CT` and `CBCT_1`, or `week1` and `week2`. `CT_1` and `CT_2` are two patients."""
    if names and all(name.startswith("ses-") for name in names):
        return True
    keyword_sets = {frozenset(naming.extract_keywords(name)) for name in names}
    if not names or not all(words and words <= _SCAN_WORDS for words in keyword_sets):
        return False
    has_time_point = any(words & _TIME_POINT_WORDS - {"prone", "supine"} for words in keyword_sets)
    if _have_several_patient_numbers(names, has_time_point):
        return False
    if has_time_point or not all(map(naming.has_digit, names)):
        return True
    # `CT_001` and `CBCT_002` end in patient ids. Longer numbers are series UIDs.
    return len(keyword_sets) > 1 and max(map(count_id_digits, names)) not in (3, 4)


def _have_several_patient_numbers(names: Collection[str], has_time_point: bool) -> bool:
    """Accept `4711_pre` beside `4712_pre`. `1_planning` and `2_week1` are numbered scans."""
    names = [name for name in names if not _DATE_OR_UID_PATTERN.search(name)]
    prefixes = [match for name in names if (match := re.fullmatch(r"(\d+)(.+)", name))]
    suffixes = [match for name in names if (match := re.fullmatch(r".+[ _-](\d{3,})", name))]
    numbers = [match[1] for match in prefixes or suffixes if not is_year_name(match[1])]
    if len(set(numbers)) < 2:
        return False
    if len(set(numbers)) < len(numbers):  # a scan counter would not repeat
        return True
    digit_count = min(map(len, numbers))
    if prefixes:
        return digit_count >= 3 or len({match[2] for match in prefixes}) == 1
    return has_time_point and digit_count >= 4


def count_id_digits(name: str) -> int:
    """Return the length of the longest run of digits."""
    return max(map(len, re.findall(r"\d+", name)), default=0)


NameRole = Literal["patient", "group"]


@dataclass(frozen=True)
class ScanIdentity:
    patient: str
    label: str = ""
    issues: tuple[DataIssue, ...] = ()
    is_group: bool = False  # the directory's volumes may each be a different patient


def identify_sibling_names(names: Collection[str]) -> dict[str, ScanIdentity]:
    """Split `names` into patient and scan, by known suffixes and then by shared stems."""
    identities = {name: ScanIdentity(*split_patient_and_label(name)) for name in names}
    patients = {identity.patient for identity in identities.values()}
    affixes_by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for patient in patients:
        stem, affix = _split_stem_and_affix(patient)
        affixes_by_stem[stem][patient] = affix
    regrouped = {}
    for stem, affixes in affixes_by_stem.items():
        if len(affixes) < 2:
            continue
        role = _infer_stem_role(
            stem, list(filter(None, affixes.values())), is_only_stem=len(affixes_by_stem) == 1
        )
        issues = () if role else (_build_stem_issue(stem, affixes),)
        for patient, affix in affixes.items():
            regrouped[patient] = (
                ScanIdentity(stem, affix.strip(" _.-"))
                if role == "patient"
                else ScanIdentity(patient, issues=issues)
            )
    return {
        name: replace(merged, label=naming.join_label(merged.label, identity.label))
        if (merged := regrouped.get(identity.patient))
        else identity
        for name, identity in identities.items()
    }


def _split_stem_and_affix(name: str) -> tuple[str, str]:
    """Split off the part that may denote a scan, with its separator. The affix may be empty."""
    if (match := re.fullmatch(r"(\D+\d+)(\D.*)", name)) and is_patient_name(match[1]):
        return match[1], match[2]  # `Case1Pack_T00`
    if (
        (match := re.fullmatch(r"(.+?[ _-])(\D*\d+)", name))
        and is_scan_name(match[1])
        and (
            is_patient_name(match[2])
            # `Study1_01` is the first patient of a clinical study.
            or (count_id_digits(match[2]) > 1 and "study" not in match[1].lower())
        )
    ):
        return match[2], match[1]  # `week1_pt7`
    if match := re.fullmatch(r"(.*\d)([ _-].+|\.\D+|[A-Za-z])", name):
        return match[1], match[2]  # `HN017_arterial`
    if (match := re.fullmatch(r"(\D+?)([ _.-](?:[^\W\d_]+[ _-]?\d{0,3}|\d{8}))", name)) and (
        is_time_point_name(scan_name := match[2][1:])
        or (is_scan_name(scan_name) and not naming.has_digit(scan_name))
    ):
        return match[1], match[2]  # `smith_week1`
    return name, ""


def _infer_stem_role(stem: str, affixes: Collection[str], *, is_only_stem: bool) -> NameRole | None:
    """Decide whether the names that share `stem` are one patient. `None` means undecidable."""
    names = [affix.strip(" _.-") for affix in affixes]
    stem_digits = count_id_digits(stem)
    affix_digits = max(map(count_id_digits, names))
    are_scan_names = all(is_scan_name(n) or is_year_name(n) for n in names)
    if is_patient_name(stem):
        is_site_number = affix_digits > max(stem_digits, 2) and not are_scan_names  # `pt_01_007`
        return "group" if is_site_number else "patient"
    if is_group_name(stem) or is_scan_name(stem):
        return "group"
    if are_respiratory_phases(names) or all(map(is_time_point_name, names)):
        return "patient"
    if is_only_stem or is_year_name(stem) or any(map(is_patient_name, names)):
        return "group"
    if are_scan_names and (stem_digits != 1 or not affix_digits):
        return "patient"
    if stem_digits > affix_digits and any(re.fullmatch("0+", name) for name in names):
        return "patient"  # scans may be counted from zero, and a site's patients rarely are
    if stem_digits < 2 or affix_digits > 2:
        return "group"
    if not all(map(str.isdecimal, names)):
        if stem_digits == affix_digits and all(map(is_identifier, names)):
            return None  # `UM01_HN01` may be a site and a subject
        is_short = max(map(len, names)) <= 2
        return "patient" if is_short or is_identifier(stem) else "group"
    if affix_digits == 1:
        return "patient"
    # Clinical trials write a site and a subject as `101-01`.
    return None if all(affix.startswith("_") for affix in affixes) else "group"


def _build_stem_issue(stem: str, names: Collection[str]) -> DataIssue:
    pattern = re.sub(r"\d+", r"\\d+", re.sub("[A-Za-z]+", "[A-Za-z]+", re.escape(stem)))
    suffix = r"[ _-][A-Za-z_-]*\d+"
    return build_ambiguity_issue(sorted(names), f"({pattern}){suffix}", f"({pattern}{suffix})")


def build_ambiguity_issue(
    names: Collection[str], one_patient_pattern: str, several_patients_pattern: str
) -> DataIssue:
    return DataIssue(
        f"These may be scans of one patient or of several: {', '.join(names):.300}.",
        f"At the top of site.toml, add patient_pattern = '{one_patient_pattern}' if they are one "
        f"patient, or patient_pattern = '{several_patients_pattern}' if they are several.",
        is_fatal=True,
        code=AMBIGUOUS_PATIENT_CODE,
    )
