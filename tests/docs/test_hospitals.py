"""Run the coordinator's and the hospital's guides, each with a separate home directory."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pydicom
import pytest

from fedrt import __version__
from fedrt.client.deployment.state import find_pending_study
from fedrt.server.deployment.state import ServerStatus
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from fedrt.simulations.phantoms.patients import make_ct_phantom
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES
from tests.cli.command import invoke_cli, parse_command_line
from tests.deployment.fixtures import find_free_port, wait_until
from tests.docs.pages import REPOSITORY_ROOT, list_shell_commands

COORDINATE, JOIN, CONTAINER = "docs/coordinate.md", "docs/join.md", "In a container"
BLOCK_IMAGING_IMPORTS = (
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'monai', 'SimpleITK', 'pydicom']));"
)
RUN_CLI = "from fedrt.cli.app import main; main()"
TINY_STUDY = """
structures = ["Bladder"]
strategies = ["multi-site", "fine-tune"]
folds = 2
training = { rounds = 2, local_steps = 2, batch_size = 2 }
plan = { patch = [16, 16, 16], channels = [4, 8], spacing_mm = [8, 8, 8] }
"""


class GuideRunner(ExitStack):
    """Runs a page's commands in order. `substitutions` replaces the page's example values."""

    def __init__(self, page, home, substitutions, program):
        super().__init__()
        home.mkdir()
        self.home, self._substitutions, self._program = home, substitutions | {"~": home}, program
        for_container = list_shell_commands(page, under_heading=CONTAINER)
        self.remaining_commands = [
            w[1:] for w in list_shell_commands(page) if w[0] == "fedrt" and w not in for_container
        ]

    def pop_command(self, expected_prefix):
        words = self.remaining_commands.pop(0)
        assert " ".join(words).startswith(expected_prefix)
        pattern = "|".join(map(re.escape, self._substitutions))
        return [
            re.sub(pattern, lambda match: str(self._substitutions[match[0]]), word)
            for word in words
        ]

    def start_command(self, words):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FEDRT_")}
        overrides = {
            "HOME": self.home,
            "PYTHONPATH": REPOSITORY_ROOT,
            "NO_PROXY": "*",
            "OMP_NUM_THREADS": "1",
        }
        process = subprocess.Popen(
            [sys.executable, "-c", self._program, *words],
            cwd=self.home,
            env=inherited | overrides,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def run_command(self, words, stdin_text="", expected_status=0):
        process = self.start_command(words)
        output, _ = process.communicate(stdin_text, timeout=120)
        assert process.returncode == expected_status
        return output


def write_export(directory, numbers):
    for number in numbers:
        hu, masks, grid = make_ct_phantom("male-pelvis", SITE_PROFILES[0], number)
        write_dicom_case(
            hu, {"Vescica": masks["Bladder"]}, grid, directory / f"{number}", patient=f"{number}"
        )
    return directory


def find_fingerprints(output):
    return re.findall(r"fingerprint: (.+)", output)


def test_a_study_goes_from_an_invitation_to_contours(tmp_path, monkeypatch):
    export, new = write_export(tmp_path / "export", range(5)), write_export(tmp_path / "new", [5])
    address = {"fl.example.org:8443": f"127.0.0.1:{find_free_port()}"}
    paths = {"/data/export": export, "/data/new": new}
    with (
        GuideRunner(
            COORDINATE, tmp_path / "coordinator", address, BLOCK_IMAGING_IMPORTS + RUN_CLI
        ) as coordinator,
        GuideRunner(JOIN, tmp_path / "hospital", paths, RUN_CLI) as hospital,
    ):
        server, site = coordinator.home / "fedrt-server", hospital.home / "fedrt-site"
        monkeypatch.chdir(hospital.home)
        monkeypatch.setenv("XDG_CACHE_HOME", str(hospital.home))

        coordinator.run_command(coordinator.pop_command("server init"))
        services = [
            coordinator.start_command(
                [*coordinator.pop_command("server start"), "--bind", "127.0.0.1"]
            )
        ]
        invited = coordinator.run_command(coordinator.pop_command("server invite"))
        assert f"install fedrt {__version__}" in invited
        shutil.copy(coordinator.home / "Zurich.invitation", hospital.home)

        assert invoke_cli(*hospital.pop_command("check")) == 0
        joined = hospital.run_command(hospital.pop_command("client join"))
        services.append(hospital.start_command(hospital.pop_command("client start")))
        shutil.copy(hospital.home / "Zurich.request", coordinator.home)

        added = coordinator.run_command(coordinator.pop_command("server add"))
        assert len(find_fingerprints(joined)) == 2
        assert find_fingerprints(joined) == find_fingerprints(invited + added)
        wait_until(
            lambda: any(not state.problem for state in ServerStatus.load_or_default(server).sites)
        )
        assert "Zurich is connected" in coordinator.run_command(
            coordinator.pop_command("server status")
        )
        coordinator.run_command(coordinator.pop_command("init"))
        (coordinator.home / "study.toml").write_text(TINY_STUDY)
        study = coordinator.start_command(coordinator.pop_command("run"))

        wait_until(lambda: find_pending_study(site), 120)
        assert "awaits approval" in hospital.run_command(hospital.pop_command("client status"))
        approve = hospital.pop_command("client approve")
        proposal = hospital.run_command(approve, "n\n", expected_status=1)
        assert "TOO FEW PATIENTS" in proposal
        assert "Omitted: multi-site" in proposal  # Zurich is the only training site
        table = re.search(r"\[aliases\]\n.*Vescica.*\n", proposal)[0]
        settings_text = (site / "site.toml").read_text().replace("[aliases]", table)
        (site / "site.toml").write_text(
            settings_text.replace("release_own_models = false", "release_own_models = true")
        )
        assert "5 patients, as Vescica" in hospital.run_command(approve, "y\n")

        assert "Mean Dice" in study.communicate(timeout=300)[0]
        assert study.returncode == 0
        assert "Zurich" in (coordinator.home / "runs/1/report.html").read_text()

        assert "-> summarised" in hospital.run_command(hospital.pop_command("client audit"))
        run = re.search(r"runs/(\w+)/patients.html", hospital.run_command(["client", "status"]))[1]
        assert (
            invoke_cli(*(word.replace("RUN", run) for word in hospital.pop_command("predict"))) == 0
        )
        (written,) = (hospital.home / "contours").rglob("*.dcm")
        assert [roi.ROIName for roi in pydicom.dcmread(written).StructureSetROISequence] == [
            "Vescica"
        ]

        for service in services:
            service.terminate()
            assert service.wait(60) == 0
        assert coordinator.remaining_commands == hospital.remaining_commands == []


@pytest.mark.parametrize("page", [COORDINATE, JOIN])
def test_the_commands_for_a_container_parse(page):
    """`compose run` hands the words after the service to fedrt, and `compose exec` names it."""
    lines = [
        words for words in list_shell_commands(page, under_heading=CONTAINER) if "fedrt" in words
    ]
    assert lines
    for words in lines:
        parse_command_line(words[words.index("fedrt") + ("exec" in words) :])
