"""The outputs of a study: three CSV tables, an HTML report and its figures."""

from pathlib import Path

from fedrt.server.analysis.tables import (
    ComparisonRow,
    ScoreRow,
    build_comparison_rows,
    build_score_rows,
)
from fedrt.server.analysis.verdict_rows import VerdictRow
from fedrt.server.analysis.verdicts import VerdictAnalyzer
from fedrt.server.state.results import StudyResults
from fedrt.shared.filesystem import encode_file_name, write_atomically, write_csv


def write_report(results: StudyResults, run_directory: Path) -> None:
    """Write the CSV files, report.html and figures/. Equal `results` give identical bytes."""
    from fedrt.server.report.html_report import StudyReportPage  # matplotlib is slow to import

    scores, comparisons = build_score_rows(results), build_comparison_rows(results)
    verdict_analyzer = VerdictAnalyzer(results, scores, comparisons)
    write_csv(run_directory / "scores.csv", ScoreRow._fields, scores)
    write_csv(run_directory / "comparisons.csv", ComparisonRow._fields, comparisons)
    write_csv(run_directory / "verdicts.csv", VerdictRow._fields, verdict_analyzer.build_rows())
    page = StudyReportPage(results, scores, comparisons, verdict_analyzer)
    figures = page.render_figures()
    write_atomically(run_directory / "report.html", page.render_html(figures))
    for name, figure in figures.items():
        path = run_directory / "figures" / f"{encode_file_name(name)}.svg"
        write_atomically(path, figure.document)
