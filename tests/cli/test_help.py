import shlex
import subprocess
import sys

import click
import pytest

from tests.cli.command import COMMANDS, invoke_cli, parse_command_line


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_a_valid_one_line_example(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = name.split()
    assert invoke_cli(*words[1:], "--help") == 0
    _, separator, example = COMMANDS[name].help.partition("Example: ")
    assert separator
    assert example.partition("\n")[0] in capsys.readouterr().out
    assert parse_command_line(shlex.split(example.partition("\n")[0])).startswith(name)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_every_parameter(name):
    assert [parameter.name for parameter in COMMANDS[name].params if not parameter.help] == []


@pytest.mark.parametrize("line", ["fedrt server", "fedrt predict model", "fedrt stop run --now"])
def test_parse_command_line_rejects_invalid_lines(line):
    with pytest.raises(click.UsageError):
        parse_command_line(line.split())


def test_help_imports_no_heavy_library():
    script = (
        "import sys; from fedrt.cli.app import app\n"
        "app(['--help'], standalone_mode=False)\n"
        "heavy_modules = {'numpy', 'pydantic', 'flwr', 'jinja2', 'torch', 'matplotlib'}\n"
        "assert not heavy_modules & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
