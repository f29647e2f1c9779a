"""Run each page's commands and programs verbatim, in order.

Only the size differs from a reader's run: the scans are tiny, and studies take a step or two.
"""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from fedrt.client.data.volumes.io import write_volume
from fedrt.shared.config.presets import STRUCTURES_BY_PRESET
from fedrt.shared.config.study import Study
from fedrt.simulations import demo
from fedrt.simulations.phantoms import writer
from tests.cli.command import invoke_cli
from tests.client.tasks.cbct_to_ct.sites import GRID, make_ct_and_cbct
from tests.docs.pages import PAGE_PATHS, REPOSITORY_ROOT, list_code_blocks, list_shell_commands

DEPLOYMENT_PAGES = (
    "docs/coordinate.md",
    "docs/join.md",
)  # test_hospitals.py runs their fedrt commands
API_PAGE = "docs/python.md"  # tests/api runs its programs
FIRST_RUN = "simulate study.toml --site north=data/north --site south=data/south --out runs/first"
ORGANS = STRUCTURES_BY_PRESET["male-pelvis"]


def write_patient(directory, seed):
    """Write a contoured CT, and a CBCT with its reference CT."""
    ct, cbct = make_ct_and_cbct(seed)
    write_volume(ct, GRID, directory / "ct/ct.nii.gz")
    write_volume(cbct, GRID, directory / "cbct/cbct.nii.gz")
    write_volume(ct, GRID, directory / "cbct/reference.nii.gz")
    _, y, x = np.indices(GRID.shape)
    for index, name in enumerate(ORGANS):
        write_volume(np.hypot(y - 14, x - 9 - 4 * index) < 2, GRID, directory / f"ct/{name}.nii.gz")


def shrink_study(study):
    table = study.model_dump()
    table["training"] |= {"rounds": 1, "local_steps": 1, "batch_size": 2}
    table["plan"] |= {"channels": (4, 4), "patch": (12, 12, 4) if study.structures else None}
    table["experiments"] = {}  # tests/test_examples.py runs those
    return Study.model_validate(table | {"folds": 2})


@pytest.fixture(scope="module", autouse=True)
def _tiny_studies():
    read_study, build_demo_study = Study.from_toml_file, demo._build_demo_study
    site_profiles = [profile._replace(patient_count=2) for profile in writer.SITE_PROFILES]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Study, "from_toml_file", lambda path: shrink_study(read_study(path)))
        patch.setattr(
            demo, "_build_demo_study", lambda preset: shrink_study(build_demo_study(preset))
        )
        patch.setattr(writer, "SITE_PROFILES", site_profiles)
        yield


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The files that the pages assume."""
    workspace = tmp_path_factory.mktemp("workspace")
    sizes = {"data/north": 5, "data/south": 5, "data/new": 1, "new-patients": 1, "export": 1}
    for index, (directory, size) in enumerate(sizes.items()):
        for patient in range(size):
            write_patient(workspace / directory / f"pt_{index}{patient}", [index, patient])
    (workspace / "site.toml").write_text('[aliases]\nBladder = "Vescica"\n')
    shutil.copytree(REPOSITORY_ROOT / "examples", workspace / "examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(workspace)
        assert invoke_cli("init", "male-pelvis") == invoke_cli(*FIRST_RUN.split()) == 0
    return workspace


def run_documented_command(words):
    """Run a command. One that installs, tests or measures is checked against the checkout."""
    match words:
        case ["fedrt", *arguments]:
            assert invoke_cli(*arguments) == 0, words
        case ["make", target]:
            recipe = re.search(
                rf"^{target}:.*\n((\t.*\n)*)", (REPOSITORY_ROOT / "Makefile").read_text(), re.M
            )
            assert recipe, words
            for line in re.findall(r"\$\(BIN\)/(fedrt .*)", recipe[1]):
                run_documented_command(shlex.split(line))
        case ["pip", "install", requirement]:
            requirement_match = re.fullmatch(r"(?:\.|fedrt)(?:\[(.*)\])?(?: @ \S+)?", requirement)
            project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
            assert requirement_match[1] in (None, *project["optional-dependencies"])
        case ["python", script, *_] if script.startswith("benchmarks/"):
            assert (REPOSITORY_ROOT / script).is_file()
        case ["python3", "-m", "venv", ".venv"] | [".", ".venv/bin/activate"]:
            pass  # the tests run in one
        case _:
            pytest.fail(f"No test runs `{shlex.join(words)}`. Add a case for it.")


def list_programs(page):
    return [] if page == API_PAGE else list_code_blocks(page, "python")


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGE_PATHS
        if page not in DEPLOYMENT_PAGES and (list_shell_commands(page) or list_programs(page))
    ],
)
def test_page_commands_succeed(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    lines = "\n".join(map(" ".join, list_shell_commands(page)))
    if "fedrt init" in lines:
        Path("study.toml").unlink()
    if "--out runs/first" in lines:
        shutil.rmtree("runs/first")
    for words in list_shell_commands(page):
        run_documented_command(words)
    for program in list_programs(page):
        exec(program.text, {})


@pytest.mark.parametrize("page", DEPLOYMENT_PAGES)
def test_deployment_install_commands_are_valid(page):
    for words in list_shell_commands(page):
        if words[0] != "fedrt" and words not in list_shell_commands(
            page, under_heading="In a container"
        ):
            run_documented_command(words)


@pytest.mark.parametrize("line", ["rm -r runs", "make nothing", "fedrt report nowhere"])
def test_unknown_or_failing_command_fails_the_test(line):
    with pytest.raises((pytest.fail.Exception, AssertionError)):
        run_documented_command(line.split())
