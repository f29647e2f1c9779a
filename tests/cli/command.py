"""The `fedrt` command, run in the test's own process so that torch is imported once."""

import signal
import sys

import click
import pytest
from typer.main import get_command

from fedrt.cli.app import app, main


def _walk_commands(name, command):
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _walk_commands(f"{name} {word}", subcommand)


COMMANDS = dict(_walk_commands("fedrt", get_command(app)))  # as in "fedrt server start"


def invoke_cli(*arguments):
    """Run the command, and return its exit code or error message."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exc_info:
            patch.setattr(sys, "argv", ["fedrt", *map(str, arguments)])
            main()
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)
    return exc_info.value.code


def split_command_line(tokens):
    """Split `tokens` into the command name and its arguments."""
    length = max(
        count for count in range(1, len(tokens) + 1) if " ".join(tokens[:count]) in COMMANDS
    )
    return " ".join(tokens[:length]), tokens[length:]


def parse_command_line(tokens):
    """Parse `tokens` with the real parser without running them, and return the command name."""
    name, arguments = split_command_line(tokens)
    if isinstance(COMMANDS[name], click.Group):
        raise click.UsageError(f"{' '.join(tokens)} names no command.")
    COMMANDS[name].make_context(name, arguments)
    return name
