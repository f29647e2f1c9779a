"""Render a check report as terminal text."""

from collections.abc import Iterator
from statistics import median

from typer import style

from fedrt.client.check.report import CaseReport, CheckReport, format_volume_cm3
from fedrt.shared.terminal import sanitize_terminal_text

_VERDICT_COLORS = {"usable": "green", "review": "yellow", "unusable": "red"}
_MAX_LISTED_STRUCTURES = 64
_INDENT = " " * 12


def format_check_report(report: CheckReport) -> str:
    verdict_lines = [line for case in report.cases for line in _format_case_verdict(case)]
    sections = (
        verdict_lines,
        _format_coverage(report),
        _format_alias_proposals(report),
        _format_check_summary(report),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _format_case_verdict(case: CaseReport) -> Iterator[str]:
    verdict = style(case.verdict.ljust(len(_INDENT)), fg=_VERDICT_COLORS[case.verdict])
    yield verdict + sanitize_terminal_text(f"{case.patient}  {case.modality}  {case.label}")
    if case.reference:
        yield sanitize_terminal_text(f"{_INDENT}Scored against {case.reference}.")
    for issue in case.issues:
        yield f"{_INDENT}- {sanitize_terminal_text(issue.message)}"
        yield _INDENT + "  " + style(sanitize_terminal_text(issue.hint), dim=True)


def _format_coverage(report: CheckReport) -> Iterator[str]:
    coverage = [item for item in report.coverage.items() if item[1] or report.required_structures]
    if not (rows := coverage[:_MAX_LISTED_STRUCTURES]):
        return
    width = max(len("Structure"), *(len(name) for name, _ in rows))
    yield style(f"{'Structure':{width}}  Usable scans  Median cm3", bold=True)
    for name, volumes_cm3 in rows:
        median_cm3 = format_volume_cm3(median(volumes_cm3)) if volumes_cm3 else "-"
        yield f"{sanitize_terminal_text(name):{width}}  {len(volumes_cm3):12}  {median_cm3:>10}"
    if omitted_count := len(coverage) - len(rows):
        yield f"and {omitted_count} more, on the page"


def _format_alias_proposals(report: CheckReport) -> Iterator[str]:
    if report.aliases_toml:
        yield "The added names are proposals and are not applied. If they are correct, use this as"
        yield "the [aliases] table of site.toml, and check again with --site site.toml:"
        yield ""
        yield from map(sanitize_terminal_text, report.aliases_toml.split("\n"))


def _format_check_summary(report: CheckReport) -> Iterator[str]:
    yield style(report.summary, bold=True)
    for issue in report.issues:
        yield f"{style(issue.message, fg='red')} {issue.hint}"
    if report.unused_files:
        file_counts = (f"{count} {kind}" for kind, count in report.unused_files.items())
        yield sanitize_terminal_text(f"Files not used: {', '.join(file_counts)}.")
    if report.export_directory:
        yield sanitize_terminal_text(
            f"The usable scans are in {report.export_directory}, as NIfTI."
        )
    yield "Images and tables, with patient data, in a directory that only you can read:"
    yield sanitize_terminal_text(str(report.page_path))
