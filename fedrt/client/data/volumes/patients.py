"""Determine the patient of each volume from the directory tree or from `patient_pattern`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from fedrt.client.data.case import AMBIGUOUS_PATIENT_CODE, Case, DataIssue
from fedrt.client.data.volumes import naming, path_names
from fedrt.client.data.volumes.header import get_volume_stem
from fedrt.client.data.volumes.path_names import (
    NameRole,
    ScanIdentity,
    build_ambiguity_issue,
    identify_sibling_names,
)
from fedrt.client.data.volumes.tool_layouts import strip_sample_number

PATIENT_MARKER_FILE = ".fedrt-patient"  # its directory is one patient, named by the whole id
_MIN_RECORD_NUMBER_DIGITS = 5  # site numbers are shorter
_MAX_SCANS_NAMED_BY_ACCESSION = 3  # more long numbers in a directory are record numbers


@dataclass
class _DirectoryNode:
    path: Path
    has_volumes: bool = False
    children: dict[str, _DirectoryNode] = field(default_factory=dict)

    def iter_subtree(self) -> Iterator[_DirectoryNode]:
        yield self
        for child in self.children.values():
            yield from child.iter_subtree()

    @cached_property
    def is_marked_patient(self) -> bool:
        return (self.path / PATIENT_MARKER_FILE).is_file()

    @property
    def contains_patients(self) -> bool:
        """Whether this is a group. A lone number under `CT` may be a series instead."""
        min_child_count = 2 if path_names.is_scan_name(self.path.name) else 1
        return self.role == "group" and len(self.children) >= min_child_count

    @cached_property
    def role(self) -> NameRole | None:
        """What the directory holds, judging by its subtree alone. `None` means undecidable."""
        name = self.path.name
        if any(node.is_marked_patient for node in self.iter_subtree()):
            return "patient" if self.is_marked_patient else "group"
        if path_names.is_collection_name(name) and not path_names.are_scans_of_one_patient(
            self.children
        ):
            return "group"
        if not self.children or path_names.is_patient_name(name):
            return "patient"
        is_named_group = path_names.is_group_name(name) or path_names.is_year_name(name)
        is_identifier = path_names.is_identifier(name) and not is_named_group
        if not is_named_group and path_names.are_respiratory_phases(self.children):
            return "patient"
        if patient_names := [
            node.path.name
            for node in self.iter_subtree()
            if path_names.is_patient_name(node.path.name)
        ]:
            # `1234/case1` may be one of a patient's treatment courses.
            is_counter = max(map(path_names.count_id_digits, patient_names)) == 1
            return None if is_identifier and is_counter else "group"
        if not is_identifier and any(child.contains_patients for child in self.children.values()):
            return "group"
        return self._infer_role_from_children(is_identifier, is_named_group)

    def _infer_role_from_children(
        self, is_identifier: bool, is_named_group: bool
    ) -> NameRole | None:
        name = self.path.name
        child_names = [naming.strip_patient_id(child, name) for child in self.children]
        digit_counts = list(map(path_names.count_id_digits, child_names))
        is_numbered_list = len(child_names) > 1 and min(digit_counts) >= 3
        has_time_points = any(map(path_names.is_time_point_name, child_names))
        if is_named_group and is_numbered_list and not has_time_points:
            return "group"  # `site_1/scan_001`
        if (
            self.has_volumes
            or name in child_names
            or any(map(path_names.is_scan_name, child_names))
        ):
            return "patient"
        if path_names.is_scan_name(name) or (
            path_names.is_group_name(name) and (min(digit_counts) or "test" not in name.lower())
        ):
            return "group"
        are_years = all(map(path_names.is_year_name, child_names))
        if are_years or not all(map(path_names.is_identifier, child_names)):
            return "patient" if path_names.is_identifier(name) else None
        if is_named_group:
            return "group"
        may_be_accession_numbers = all(map(str.isdecimal, self.children)) and (
            len(child_names) == 1
            or (len(child_names) <= _MAX_SCANS_NAMED_BY_ACCESSION and min(digit_counts) >= 6)
        )
        if may_be_accession_numbers and name.isdecimal() and len(name) >= _MIN_RECORD_NUMBER_DIGITS:
            return "patient"
        return None if is_identifier or may_be_accession_numbers else "group"


def identify_directories(
    directories: Collection[Path], data_directory: Path
) -> dict[Path, ScanIdentity]:
    """Return the identity of each of `directories`, which contain volumes."""
    root = _build_tree(directories, data_directory)
    while not _is_single_patient(root) and not root.has_volumes and len(root.children) == 1:
        [child] = root.children.values()
        is_wrapper = not (child.has_volumes or naming.has_digit(child.path.name))
        if not is_wrapper and (child.role is not None or len(child.children) < 2):
            break
        root = child
    if _is_single_patient(root):
        identity = _identify_nodes({root.path.name: root})[root.path.name]
        return dict(_iter_scan_identities(root, identity, ()))

    identities: dict[Path, ScanIdentity] = {}
    patient_nodes = list(_iter_patient_nodes(root, identities, ()))
    groups_by_patient = defaultdict(set)
    for _, identity, groups in patient_nodes:
        groups_by_patient[identity.patient].add(tuple(filter(_may_restart_numbering, groups)))
    for node, identity, groups in patient_nodes:
        if len(group_paths := groups_by_patient[identity.patient]) > 1:
            identity = _resolve_repeated_id(identity, groups, group_paths)
        identities.update(_iter_scan_identities(node, identity, groups))
    return identities


def _build_tree(directories: Collection[Path], data_directory: Path) -> _DirectoryNode:
    root = _DirectoryNode(data_directory)
    for directory in directories:
        node = root
        for name in directory.relative_to(data_directory).parts:
            node = node.children.setdefault(name, _DirectoryNode(node.path / name))
        node.has_volumes = True
    return root


def _is_single_patient(node: _DirectoryNode) -> bool:
    if node.is_marked_patient:
        return True
    if any(child.is_marked_patient or child.contains_patients for child in node.children.values()):
        return False
    if any(map(path_names.is_collection_name, node.children)):
        return False
    if path_names.is_patient_name(node.path.name) and node.children:
        return all(map(path_names.is_scan_name, node.children))
    return path_names.are_scans_of_one_patient(node.children)


def _iter_patient_nodes(
    group: _DirectoryNode, group_identities: dict[Path, ScanIdentity], groups: tuple[str, ...]
) -> Iterator[tuple[_DirectoryNode, ScanIdentity, tuple[str, ...]]]:
    """Yield each patient directory with the names of its groups, and fill `group_identities`."""
    patient, label = path_names.split_patient_and_label(group.path.name)
    group_identities[group.path] = ScanIdentity(
        patient, naming.join_label(*groups, label), is_group=True
    )
    roles = _resolve_sibling_roles(group.children)
    identities = _identify_nodes(
        {name: child for name, child in group.children.items() if roles[name] != "group"}
    )
    for name, child in group.children.items():
        if roles[name] == "group":
            yield from _iter_patient_nodes(child, group_identities, (*groups, name))
            continue
        identity = identities[name]
        if roles[name] is None:
            paths = [f"{name}/{child_name}" for child_name in child.children]
            parent = "[^/]+/" * len(groups)
            issue = build_ambiguity_issue(paths, f"{parent}([^/]+)/", f"{parent}([^/]+/[^/]+)/")
            identity = replace(identity, issues=(issue,))
        yield child, identity, groups


def _identify_nodes(nodes: Mapping[str, _DirectoryNode]) -> dict[str, ScanIdentity]:
    """Return the identity of each of the sibling patient directories in `nodes`."""
    identities = {name: ScanIdentity(unquote(name)) for name in nodes}
    names_and_sample_numbers = {
        name: strip_sample_number(name, node.children)
        for name, node in nodes.items()
        if not node.is_marked_patient
    }
    inferred = identify_sibling_names([name for name, _ in names_and_sample_numbers.values()])
    for name, (stripped_name, sample_number) in names_and_sample_numbers.items():
        identity = inferred[stripped_name]
        identities[name] = replace(identity, label=naming.join_label(identity.label, sample_number))
    return identities


def _resolve_sibling_roles(nodes: Mapping[str, _DirectoryNode]) -> dict[str, NameRole | None]:
    """Give an undecidable directory the role of its siblings, if they agree."""
    sibling_roles = {node.role for node in nodes.values()} - {None}
    child_name_counts = Counter(name for node in nodes.values() for name in node.children)
    patient_formats = {
        _mask_digits(name)
        for name, node in nodes.items()
        if node.role == "patient" and naming.has_digit(name)
    }

    def resolve_role(node: _DirectoryNode) -> NameRole | None:
        if node.role:
            return node.role
        if _mask_digits(node.path.name) not in patient_formats and patient_formats.issuperset(
            map(_mask_digits, node.children)
        ):
            return "group"  # `download_001/p2` beside `p1`
        if len(sibling_roles) == 1:
            return next(iter(sibling_roles))
        has_recurring_scan_name = any(
            child_name_counts[name] > 1
            and (path_names.is_year_name(name) or not naming.has_digit(name))
            for name in node.children
        )
        has_one_scan = sum(descendant.has_volumes for descendant in node.iter_subtree()) == 1
        return "patient" if has_recurring_scan_name or has_one_scan else None

    return {name: resolve_role(node) for name, node in nodes.items()}


def _mask_digits(name: str) -> str:
    return re.sub(r"\d", "0", name)


def _may_restart_numbering(group_name: str) -> bool:
    """Return whether the same id in this group and in another may be two patients."""
    return not (
        path_names.is_scan_name(group_name)
        or path_names.is_year_name(group_name)
        or path_names.is_collection_name(group_name)
    )


def _resolve_repeated_id(
    identity: ScanIdentity, groups: tuple[str, ...], group_paths: Collection[tuple[str, ...]]
) -> ScanIdentity:
    """Handle a patient id that occurs in several `group_paths`. Sites number independently."""
    site_paths = {tuple(filter(path_names.is_site_name, path)) for path in group_paths}
    if len(site_paths) == len(group_paths):
        site_names = filter(path_names.is_site_name, groups)
        return replace(identity, patient=naming.join_label(*site_names, identity.patient))
    parent = "[^/]+/" * len(groups)
    paths = sorted("/".join((*path, identity.patient)) for path in group_paths)
    issue = build_ambiguity_issue(paths, f"{parent}([^/]+)/", f"({parent}[^/]+)/")
    return replace(identity, issues=(issue,))


def _iter_scan_identities(
    patient_node: _DirectoryNode, identity: ScanIdentity, groups: tuple[str, ...]
) -> Iterator[tuple[Path, ScanIdentity]]:
    for node in patient_node.iter_subtree():
        subdirectory_names = node.path.relative_to(patient_node.path).parts
        label = naming.join_label(*groups, identity.label, *subdirectory_names)
        yield node.path, replace(identity, label=label)


def unify_patient_letter_case(cases: Sequence[Case]) -> list[Case]:
    """Give `HN1_pre` and `hn1_post` one id. Ids that share a scan label remain distinct."""
    cases_by_key = defaultdict(list)
    for case in cases:
        cases_by_key[case.patient.casefold()].append(case)
    patient_by_key = {
        key: min(case.patient for case in patient_cases)
        for key, patient_cases in cases_by_key.items()
        if len({case.label for case in patient_cases}) == len(patient_cases)
    }
    return [
        replace(case, patient=patient_by_key.get(case.patient.casefold(), case.patient))
        for case in cases
    ]


def apply_patient_pattern(case: Case, pattern: re.Pattern[str], data_directory: Path) -> Case:
    """Replace the inferred patient by what `pattern` captures in the image's relative path."""
    if not case.scan:
        return case
    image_path = case.scan.files[0]
    relative_path = (image_path.parent / get_volume_stem(image_path)).relative_to(data_directory)
    text = relative_path.as_posix()
    issues = tuple(issue for issue in case.issues if issue.code != AMBIGUOUS_PATIENT_CODE)
    if not ((match := pattern.search(text)) and match[1]):
        issue = DataIssue(
            f"patient_pattern '{pattern.pattern}' captures no patient id in {text}.",
            "Correct it in site.toml.",
            is_fatal=True,
            code="patient-pattern-mismatch",
        )
        return replace(case, issues=(*issues, issue))
    remainder = f"{text[: match.start(1)]}/{text[match.end(1) :].lstrip(' _.-')}"
    return replace(
        case,
        patient=match[1].replace("/", "_"),
        label=naming.join_label(*remainder.split("/")) or "scan",
        issues=issues,
    )
