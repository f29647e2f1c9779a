"""Exit codes and output streams of a real `fedrt` process."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from subprocess import PIPE

import pytest

from fedrt.server.state.results import RESULTS_FILE
from tests.docs.pages import REPOSITORY_ROOT
from tests.server.studies import make_synthetic_study
from tests.simulations.hospitals import write_tiny_sites

FEDRT_COMMAND = (sys.executable, "-m", "fedrt")
ASCII_ENVIRONMENT = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ENDLESS_STUDY = """
structures = ["Ball"]
strategies = ["multi-site"]
folds = 2
[training]
rounds = 100000
local_steps = 1
[plan]
patch = [12, 12, 12]
channels = [4, 8]
"""


def read_documented_exit_code(meaning):
    """Return the code of the only row in the exit code table that contains `meaning`."""
    (code,) = re.findall(
        rf"^\| (\d+) \|.*{meaning}", (REPOSITORY_ROOT / "docs/commands.md").read_text("utf-8"), re.M
    )
    return int(code)


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    for color_variable in ("FORCE_COLOR", "GITHUB_ACTIONS", "PY_COLORS", "TTY_COMPATIBLE"):
        monkeypatch.delenv(color_variable, raising=False)


@pytest.fixture
def finished_run(tmp_path):
    results, _ = make_synthetic_study({"Łódź": 6, "Zürich": 6})
    results.save(tmp_path / "run" / RESULTS_FILE)


@pytest.fixture
def endless_simulation(tmp_path):
    write_tiny_sites(tmp_path, north=4)
    (tmp_path / "study.toml").write_text(ENDLESS_STUDY)
    return (*FEDRT_COMMAND, "simulate", "study.toml", "--site", "north=north", "--out", "run")


def test_success_prints_only_to_stdout():
    result = subprocess.run([*FEDRT_COMMAND, "init", "breast"], capture_output=True)
    assert (result.returncode, result.stderr) == (read_documented_exit_code("Success"), b"")
    assert b"study.toml" in result.stdout


@pytest.mark.parametrize(
    ("line", "meaning", "message"),
    [
        ("report nowhere", "Invalid input", b"Error: nowhere"),
        ("init breast --out /dev/null/study.toml", "Invalid input", b"Error: /dev/null"),
        ("report", "Usage error", b"Missing argument"),
        ("reprot run", "Usage error", b"Did you mean 'report'"),
    ],
)
def test_error_is_plain_text_only_on_stderr(line, meaning, message):
    result = subprocess.run([*FEDRT_COMMAND, *line.split()], capture_output=True)
    assert (result.returncode, result.stdout) == (read_documented_exit_code(meaning), b"")
    assert message in result.stderr
    assert not re.search(rb"Traceback|\x1b", result.stderr)


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize("line", ["--help", "init breast", "report run"])
def test_closed_pipe_exits_silently(line):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = subprocess.run([*FEDRT_COMMAND, *line.split()], stdout=write_fd, stderr=PIPE)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (read_documented_exit_code("pipe"), b"")


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize(("line", "text"), [("-h", "simulate"), ("report run", r"Z\xfcrich")])
def test_ascii_locale_gets_ascii_output(line, text):
    result = subprocess.run(
        [*FEDRT_COMMAND, *line.split()], capture_output=True, env=os.environ | ASCII_ENVIRONMENT
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert text in result.stdout.decode("ascii")


def test_sigterm_stops_a_study_with_a_plain_text_log(endless_simulation):
    with subprocess.Popen(
        endless_simulation, stderr=PIPE, env=os.environ | ASCII_ENVIRONMENT
    ) as process:
        log = b""
        while b"Training" not in log and process.poll() is None:
            log += process.stderr.readline()
        process.terminate()
        log += process.stderr.read()
    assert process.returncode == read_documented_exit_code("SIGTERM"), log
    assert log.splitlines()[-1].startswith(b"Stopped.")
    assert re.fullmatch(rb"[ -~\n]*", log)


def test_sigint_stops_a_study_and_restores_the_cursor(endless_simulation):
    controller_fd, terminal_fd = pty.openpty()
    with subprocess.Popen(
        endless_simulation,
        stderr=terminal_fd,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a foreground job
    ) as process:
        os.close(terminal_fd)
        output = b""
        while b"models scored" not in output:
            output += os.read(controller_fd, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # Linux's end of file on a terminal
            while chunk := os.read(controller_fd, 4096):
                output += chunk
    os.close(controller_fd)
    assert process.returncode == read_documented_exit_code("Ctrl-C")
    assert output.rindex(b"\x1b[?25l") < output.rindex(b"\x1b[?25h") < output.rindex(b"Stopped.")
