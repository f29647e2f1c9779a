"""Terminal output: consoles, warnings, and run progress as live bars or periodic log lines."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedrt.server.state.status import RunStatus, StatusCallback

# Markup is disabled, so that user text is printed verbatim.
stdout_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class _ConsoleWarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:  # errors are printed when the command exits
            stderr_console.print(f"Warning: {record.getMessage()}", style="yellow")


_WARNING_HANDLER = _ConsoleWarningHandler()


def install_warning_handler() -> None:
    logging.getLogger("fedrt").addHandler(_WARNING_HANDLER)


LOG_INTERVAL_S = 30
PHASE_LABELS = {
    "enrolling": "Waiting for the sites to read their scans",
    "preparing": "Preparing the scans",
    "training": "Training and scoring",
    "reporting": "Writing the report",
    "finished": "Finished",
}


def format_status_line(status: RunStatus) -> str:
    if status.phase != "training":
        return PHASE_LABELS[status.phase]
    completed, total = (
        sum(getattr(arm, key) for arm in status.arms) for key in ("rounds_done", "rounds")
    )
    if completed == total:
        scored = sum(arm.scored for arm in status.arms)
        return f"{PHASE_LABELS[status.phase]}: {scored} of {len(status.arms)} models scored"
    eta = f", about {format_duration(status.seconds_left)} left" if status.seconds_left else ""
    return f"{PHASE_LABELS[status.phase]}: {completed} of {total} rounds{eta}"


def format_duration(duration_s: float) -> str:
    if duration_s < 90:
        return f"{max(1, round(duration_s))} s"
    return f"{round(duration_s / 60)} min" if duration_s < 5400 else f"{duration_s / 3600:.1f} h"


def render_progress(status: RunStatus) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for strategy in dict.fromkeys(arm.strategy for arm in status.arms):
        arms = [arm for arm in status.arms if arm.strategy == strategy]
        completed, total = sum(arm.rounds_done for arm in arms), sum(arm.rounds for arm in arms)
        scored = f"{sum(arm.scored for arm in arms)} of {len(arms)} models scored"
        table.add_row(
            strategy, ProgressBar(total, completed, width=24), f"{completed}/{total}", scored
        )
    awaited_text = f"Waiting for {', '.join(status.awaited)}" if status.awaited else ""
    return Group(Text(format_status_line(status), "bold"), table, Text(awaited_text, "dim"))


@contextmanager
def display_progress() -> Iterator[StatusCallback]:
    if not stderr_console.is_terminal:
        yield _ProgressLogger().log_status
        return
    with Live(console=stderr_console, transient=True, refresh_per_second=2) as live:
        yield lambda status: live.update(render_progress(status))


class _ProgressLogger:
    def __init__(self) -> None:
        self._phase, self._next_log_time = "", 0.0

    def log_status(self, status: RunStatus) -> None:
        if status.phase != self._phase or time.monotonic() > self._next_log_time:
            self._phase, self._next_log_time = status.phase, time.monotonic() + LOG_INTERVAL_S
            stderr_console.print(format_status_line(status))
