"""Match a scan's structure names to those of a study, and propose aliases."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Literal

from fedrt.client.data.case import Case, DataIssue
from fedrt.shared.config.settings import list_structure_operators, normalize_structure_name

Side = Literal["left", "right"]


def _build_side_map(left_words: str, right_words: str) -> dict[str, Side]:
    sides: dict[str, Side] = dict.fromkeys(left_words.split(), "left")
    return sides | dict.fromkeys(right_words.split(), "right")


def _parse_word_groups(*lines: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(line.split()) for line in lines)


ENGLISH_SIDE_WORDS = _build_side_map("l lt left", "r rt right")
ALL_SIDE_WORDS = ENGLISH_SIDE_WORDS | _build_side_map(
    "sin sn sx sinistro sinistra li links linke linker gauche izq izquierdo izquierda",
    "dx dex destro destra re rechts rechte rechter droit droite der dcha derecho derecha",
)
SIDE_INITIALS = _build_side_map("g s i", "d")  # ambiguous: used only in proposals

# Unambiguous synonyms. Each line starts with the TG-263 name.
SYNONYMS = _parse_word_groups(
    "bladder urinarybladder",
    "bonemandible mandible",
    "esophagus oesophagus",
    "femurhead femoralhead",
    "glndsubmand submandibular submandibulargland",
    "glndthyroid thyroid thyroidgland",
    "opticnrv opticnerve",
    "parotid parotidgland",
    "prostate prostategland",
    "seminalves seminalvesicles",
)

# Proposed, never applied: Italian, German, French, Spanish, Dutch and clinical shorthand.
TRANSLATIONS = _parse_word_groups(
    "bladder urinarybladder vescica blase harnblase vessie vejiga blaas",
    "bonemandible mandible mandibola mandibula unterkiefer mandibule onderkaak",
    "brainstem troncoencefalico hirnstamm tronccerebral troncoencefalo hersenstam",
    "breast mammella seno mamma brust sein mama borst",
    "esophagus oesophagus esofago osophagus speiserohre oesophage slokdarm",
    "femurhead femoralhead femur femore testafemorale huftkopf femurkopf tetefemorale "
    "cabezafemoral femurkop heupkop",
    "heart cuore herz coeur corazon hart",
    "kidney rene niere rein rinon nier",
    "larynx laringe kehlkopf",
    "liver fegato leber foie higado lever",
    "lung polmone lunge poumon pulmon long",
    "parotid parotidgland parotide parotis parotida",
    "prostate prostata prostaat",
    "rectum retto rektum recto anorectum endeldarm",
    "seminalves seminalvesicles sv vs vesicles vescicole vescicoleseminali samenblasen "
    "vesiculesseminales vesiculasseminales zaadblaasjes",
    "spinalcord cord myelon midollo ruckenmark moelle medula myelum ruggenmerg",
    "uterus utero gebarmutter baarmoeder",
)

# These words mark a target, a margin or a substructure rather than the organ itself.
NON_ORGAN_WORDS = frozenset({"ptv", "ctv", "gtv", "itv", "prv", "opt", "ring", "wall", "minus"})


Aliases = Mapping[str, Sequence[str]]  # study name -> site names

# In a vertebra's name, L means lumbar.
_LUMBAR_VERTEBRA_PATTERN = re.compile(r"(?i)(?<![a-z])L[1-5](?!\d)|^VB[ _]?L$")
_ALIASES_HINT = "Correct [aliases] in site.toml."


def match_structure_names(case: Case, required_structures: Sequence[str], aliases: Aliases) -> Case:
    """Return `case` with its `structure_name_map`, and a fatal issue for each ambiguity."""
    if case.scan is None:
        return case
    matches = _find_matching_names(case.scan.structures, required_structures, aliases)
    issues = [
        DataIssue(
            f"{' and '.join(map(repr, names))} could each be {structure}.",
            "Keep one: rename or remove the others, or delete them from [aliases] in site.toml.",
            is_fatal=True,
            code="ambiguous-structure",
        )
        for structure, names in matches.items()
        if len(names) > 1
    ]
    name_map = {structure: names[0] for structure, names in matches.items() if len(names) == 1}
    for name in dict.fromkeys(name_map.values()):
        structures = [structure for structure in name_map if name_map[structure] == name]
        if len(structures) > 1:
            message = f"{name!r} matches both {' and '.join(structures)}."
            issues.append(DataIssue(message, _ALIASES_HINT, is_fatal=True, code="alias-conflict"))
    for structure, name in name_map.items():
        if {parse_side(structure), parse_side(name)} == {"left", "right"}:
            message = f"{name!r} is an alias of {structure}, which is on the opposite side."
            issues.append(DataIssue(message, _ALIASES_HINT, is_fatal=True, code="wrong-side"))
    if required_structures and not any(matches.values()):
        issues.append(_build_no_match_issue(case.scan.structures, required_structures))
    return replace(case, structure_name_map=name_map, issues=(*case.issues, *issues))


def propose_aliases(
    names_in_files: Iterable[str], required_structures: Sequence[str], aliases: Aliases
) -> dict[str, list[str]]:
    """Return the unmatched names that may mean each structure, for the user to confirm."""
    names = sorted(set(names_in_files))
    matched_names = {
        name
        for matches in _find_matching_names(names, required_structures, aliases).values()
        for name in matches
    }
    proposals = {
        structure: [
            name
            for name in names
            if name not in matched_names and _is_alias_candidate(name, structure)
        ]
        for structure in required_structures
    }
    return {structure: names for structure, names in proposals.items() if names}


def parse_side(name: str) -> Side | None:
    """Return the side in `name`, if it has exactly one."""
    return _split_side(name, ALL_SIDE_WORDS)[0]


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Split `name` into lowercase words: `FemoralHead (L)2` gives femoral, head, l, 2."""
    name = unicodedata.normalize("NFC", name)  # a combining accent would end the word
    character_classes = "".join(
        "A" if char.isupper() else "a" if char.isalpha() else "0" if char.isdecimal() else " "
        for char in name
    )
    spans = (match.span() for match in re.finditer("A+(?!a)|A?a+|0+", character_classes))
    return tuple(name[start:end].casefold() for start, end in spans)


def _find_matching_names(
    names: Sequence[str], required_structures: Sequence[str], aliases: Aliases
) -> dict[str, list[str]]:
    explicit_keys = {
        structure: {normalize_structure_name(structure)} for structure in required_structures
    }
    for structure, keys in explicit_keys.items():
        for key, site_names in aliases.items():
            if normalize_structure_name(key) == normalize_structure_name(structure):
                keys.update(map(normalize_structure_name, site_names))
    all_explicit_keys = set().union(*explicit_keys.values())
    normalized_names = [(name, normalize_structure_name(name)) for name in names]
    accepted_keys = {
        structure: keys | (_list_equivalent_keys(structure) - all_explicit_keys)
        for structure, keys in explicit_keys.items()
    }
    return {
        structure: [name for name, key in normalized_names if key in keys]
        for structure, keys in accepted_keys.items()
    }


@lru_cache(maxsize=4096)
def _list_equivalent_keys(structure: str) -> frozenset[str]:
    """Return the normalized forms of all unambiguous synonyms of `structure`."""
    operators = _extract_operators(structure)
    if operators not in ("", "~"):  # the word order of a derived structure is significant
        return frozenset()
    side, words = _split_side(structure, ENGLISH_SIDE_WORDS)
    organ = "".join(words)
    organs = next((group for group in SYNONYMS if organ in group), (organ,))
    if side is None:
        return frozenset(synonym + operators for synonym in organs)
    side_words = [
        side_word for side_word in ENGLISH_SIDE_WORDS if ENGLISH_SIDE_WORDS[side_word] == side
    ]
    return frozenset(
        key + operators
        for synonym in organs
        for side_word in side_words
        for key in (synonym + side_word, side_word + synonym)
    )


def _extract_operators(name: str) -> str:
    return "".join(list_structure_operators(normalize_structure_name(name)))


def _is_alias_candidate(name: str, structure: str) -> bool:
    if _extract_operators(name) != _extract_operators(structure):
        return False
    side, organ_words = _split_side(_strip_accents(structure), ALL_SIDE_WORDS)
    side_words = ALL_SIDE_WORDS | SIDE_INITIALS if side else ALL_SIDE_WORDS
    name_side, words = _split_side(_strip_accents(name), side_words)
    if name_side != side or NON_ORGAN_WORDS.intersection(words).difference(organ_words):
        return False
    organ = "".join(organ_words)
    spellings = {organ}.union(*(group for group in TRANSLATIONS if organ in group))
    suffixes = tuple("".join(words[i:]) for i in range(len(words)))
    return bool(get_close_matches("".join(words), spellings, cutoff=0.81)) or any(
        spelling in words
        or (len(spelling) > 3 and any(suffix.startswith(spelling) for suffix in suffixes))
        for spelling in spellings
    )


def _split_side(name: str, side_words: Mapping[str, Side]) -> tuple[Side | None, Sequence[str]]:
    """Return the side in `name`, if it has exactly one, and the remaining words."""
    spaced_name = re.sub(
        r"(?i)^(left|right)|(left|right)$", r" \g<0> ", name
    )  # as in `leftparotid`
    words = split_words(spaced_name)
    sides = {side_words[word] for word in words if word in side_words}
    if len(sides) != 1 or _LUMBAR_VERTEBRA_PATTERN.search(name):
        return None, words
    return sides.pop(), [word for word in words if word not in side_words]


def _strip_accents(name: str) -> str:
    return "".join(
        char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char)
    )


def _build_no_match_issue(names: Sequence[str], required_structures: Sequence[str]) -> DataIssue:
    if not names:
        return DataIssue(
            "The scan has no structures.", "Add its contours.", is_fatal=True, code="no-structures"
        )
    return DataIssue(
        f"The scan has none of {', '.join(required_structures)}. It has {', '.join(names):.500}.",
        "List this site's names under [aliases] in site.toml; `fedrt check` proposes them.",
        is_fatal=True,
        code="no-matching-structures",
    )
