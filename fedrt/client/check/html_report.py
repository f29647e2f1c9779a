"""Render a check report as an HTML page that needs no network access."""

from pathlib import Path
from statistics import median

from fedrt.client.check.report import CheckReport, format_volume_cm3
from fedrt.client.data.rendering import CONTOUR_COLORS, VIEW_SIZE_PIXELS
from fedrt.shared.filesystem import PRIVATE_FILE_MODE, write_atomically
from fedrt.shared.templating import load_template

_MAX_COLUMNS = 12  # in the overview table; each scan's section lists all its structures


def write_check_page(report: CheckReport, path: Path) -> None:
    template = load_template(
        Path(__file__).with_suffix(".html"), filters={"volume": format_volume_cm3, "median": median}
    )
    coverage = report.coverage
    columns = list(coverage)[: None if report.required_structures else _MAX_COLUMNS]
    page = template.render(
        report=report,
        coverage=coverage,
        columns=columns,
        colors=CONTOUR_COLORS,
        view_size_px=VIEW_SIZE_PIXELS,
    )
    content = page.encode(errors="replace")  # file names may not be valid Unicode
    write_atomically(path, content, mode=PRIVATE_FILE_MODE)
