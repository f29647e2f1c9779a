"""Format alias proposals for the user to paste into site.toml. They are never applied here."""

from collections.abc import Sequence

from fedrt.client.data.case import Case
from fedrt.client.data.structure_names import Aliases, propose_aliases
from fedrt.shared.config.settings import format_toml, normalize_structure_name


def build_alias_proposals(
    cases: Sequence[Case], required_structures: Sequence[str], aliases: Aliases
) -> tuple[dict[str, list[str]], str]:
    """Return the candidates for each structure that a scan lacks, and a full [aliases] table."""
    scans = [(case.scan.structures, case.structure_name_map) for case in cases if case.scan]
    candidates_by_structure = propose_aliases(
        {name for names, _ in scans for name in names}, required_structures, aliases
    )
    table = {key: list(names) for key, names in aliases.items()}
    proposals, comment_lines = {}, []
    for structure, candidates in candidates_by_structure.items():
        candidates_by_scan = [
            set(candidates).intersection(scan_names)
            for scan_names, name_map in scans
            if structure not in name_map
        ]
        if not (names := sorted(set().union(*candidates_by_scan))):
            continue
        proposals[structure] = names
        key = next(
            (
                key
                for key in table
                if normalize_structure_name(key) == normalize_structure_name(structure)
            ),
            structure,
        )
        # Candidates that occur in the same scan are mutually exclusive, so the user must choose.
        if any(len(scan_candidates) > 1 for scan_candidates in candidates_by_scan):
            existing_aliases = table.get(key, [])
            action = "Replace its line above with one" if existing_aliases else "Uncomment one"
            comment_lines.append(f"# Which is {structure}? {action}:\n")
            comment_lines += [
                f"# {format_toml({key: [*existing_aliases, name]})}" for name in names
            ]
        else:
            table[key] = [*table.get(key, []), *names]
    text = "".join(["[aliases]\n", format_toml(table), *comment_lines]).rstrip()
    return proposals, text if proposals else ""
