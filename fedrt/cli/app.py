"""Entry point of the `fedrt` command. docs/commands.md lists the exit codes."""

import io
import signal
import sys
from typing import Annotated

import typer

from fedrt import __version__
from fedrt.api.context import translate_errors
from fedrt.cli import data, deployment, models, study
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import expand_user

EXIT_CODE_SIGPIPE, EXIT_CODE_SIGTERM = 141, 143  # as a shell reports SIGPIPE and SIGTERM

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command_module in (study, data, models, deployment):
    app.add_typer(command_module.app)


class SigtermInterrupt(KeyboardInterrupt):
    """Raised on SIGTERM, so that a command shuts down as it does on Ctrl-C."""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"fedrt {__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train radiotherapy models across hospitals, and determine which model each should use.

    Example: fedrt demo --out runs/demo
    """


def main() -> None:
    signal.signal(signal.SIGTERM, _handle_sigterm)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot encode
    try:
        with translate_errors():
            app(list(map(_expand_user_in_argument, sys.argv[1:])), prog_name="fedrt")
    except SystemExit as system_exit:
        sys.exit(_get_exit_code(system_exit))
    except FedrtError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: This machine ran out of memory. Free memory, and try again.")


def _expand_user_in_argument(argument: str) -> str:
    """Expand the `~` that a shell leaves in `--out=~/run` and in quoted arguments."""
    option, separator, value = (
        argument.partition("=") if argument.startswith("--") else ("", "", argument)
    )
    return option + separator + expand_user(value)


def _handle_sigterm(*_: object) -> None:
    raise SigtermInterrupt


def _get_exit_code(system_exit: SystemExit) -> int | str | None:
    """Return the exit code. typer and rich report a broken pipe as 1, and SIGTERM as SIGINT."""
    match system_exit.__context__:
        case BrokenPipeError():
            return EXIT_CODE_SIGPIPE
        case typer.Exit(__cause__=SigtermInterrupt()):
            return EXIT_CODE_SIGTERM
    return system_exit.code
