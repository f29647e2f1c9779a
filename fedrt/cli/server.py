"""The `fedrt server` commands."""

from pathlib import Path
from typing import Annotated

import typer

from fedrt import __version__
from fedrt.shared.errors import FedrtError

app = typer.Typer(
    no_args_is_help=True,
    help="Coordinate hospitals.\n\nExample: fedrt server init fl.example.org:8443",
)

DEFAULT_SERVER_DIRECTORY = Path.home() / "fedrt-server"
ServerDirectoryOption = Annotated[
    Path,
    typer.Option(
        "--folder",
        envvar="FEDRT_SERVER",
        help="The coordinator's state directory.",
        metavar="DIR",
        show_default="~/fedrt-server",
    ),
]


@app.command()
def init(
    address: Annotated[str, typer.Argument(help="HOST[:PORT], as hospitals will reach it.")],
    certificate: Annotated[
        Path | None, typer.Option(help="Your institution's certificate chain.", metavar="PEM")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="Its private key.", metavar="PEM")] = None,
    authority: Annotated[
        Path | None,
        typer.Option(help="Its CA certificate, unless the CA is public.", metavar="PEM"),
    ] = None,
    move: Annotated[
        bool, typer.Option("--move", help="Change address or CA. Every site must rejoin.")
    ] = False,
    folder: ServerDirectoryOption = DEFAULT_SERVER_DIRECTORY,
) -> None:
    """Create the coordinator and its certificate. Run it again to renew the certificate.

    Example: fedrt server init fl.example.org:8443
    """
    from fedrt.server.deployment.certificates import (
        CustomCertificate,
        initialize_coordinator,
        read_certificate_expiry,
    )

    custom_certificate = (
        CustomCertificate(certificate, key, authority) if certificate and key else None
    )
    if not custom_certificate and (certificate or key or authority):
        raise FedrtError(
            "A custom certificate needs both --certificate and --key.", code="missing-option"
        )
    coordinator = initialize_coordinator(
        folder, address, custom_certificate, allow_endpoint_change=move
    )
    typer.echo(
        f"The coordinator in {folder} will serve {coordinator.url}. "
        f"Its certificate expires on {read_certificate_expiry(folder):%Y-%m-%d}.\n"
        "Next: `fedrt server start`, and `fedrt server invite NAME` for each hospital."
    )


@app.command()
def invite(
    name: Annotated[str, typer.Argument(help="The site's name in every table and report.")],
    out: Annotated[
        Path | None, typer.Option(help="Default: NAME.invitation.", metavar="FILE")
    ] = None,
    folder: ServerDirectoryOption = DEFAULT_SERVER_DIRECTORY,
) -> None:
    """Write the invitation file with which a hospital joins.

    Example: fedrt server invite Zurich
    """
    from fedrt.server.deployment import site_registry
    from fedrt.shared.filesystem import encode_file_name

    invitation = site_registry.invite_site(folder, name)
    out = out or Path(f"{encode_file_name(invitation.site)}.invitation")
    invitation.save(out)
    typer.echo(
        f"Send {out} to {invitation.site} as an attachment, for `fedrt client join`.\n"
        f"The hospital must install fedrt {__version__}, as you have.\n"
        f"Invitation fingerprint: {invitation.fingerprint}\n"
        "Next: `fedrt server add`, with the request that comes back."
    )


@app.command()
def add(
    request: Annotated[Path, typer.Argument(help="The file from the site's `client join`.")],
    folder: ServerDirectoryOption = DEFAULT_SERVER_DIRECTORY,
) -> None:
    """Admit a hospital's key under its invited name.

    Example: fedrt server add Zurich.request
    """
    from fedrt.server.deployment import site_registry
    from fedrt.shared.schema.invitation import JoinRequest

    join_request = JoinRequest.from_file(request)
    site_registry.admit_site(folder, join_request)
    typer.echo(
        f"{join_request.site} is admitted.\nRequest fingerprint: {join_request.fingerprint}\n"
        "Compare it with the hospital's by telephone. If they differ, revoke the site."
    )


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(help="The site's name.")],
    folder: ServerDirectoryOption = DEFAULT_SERVER_DIRECTORY,
) -> None:
    """Revoke a hospital's key, with immediate effect.

    Example: fedrt server revoke Zurich
    """
    from fedrt.server.deployment import site_registry

    site = site_registry.revoke_site(folder, name)
    typer.echo(
        f"{site} is revoked. A study that includes it waits until you invite it again, "
        "or continue with `fedrt run --without`."
    )


@app.command()
def start(
    bind: Annotated[
        str | None, typer.Option(help="Listen on this address. Default: all.", metavar="IP")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            help="Listen on this port, if a router or proxy forwards the public port to it.",
            metavar="N",
            min=1,
            max=65535,
        ),
    ] = None,
    folder: ServerDirectoryOption = DEFAULT_SERVER_DIRECTORY,
) -> None:
    """Serve the hospitals until Ctrl-C, and resume any unfinished study.

    Example: fedrt server start
    """
    from fedrt.server.deployment.state import load_coordinator
    from fedrt.shared.daemon import configure_logging, install_stop_signal_handlers

    load_coordinator(folder)
    stop_event = install_stop_signal_handlers()
    configure_logging(folder / "server.log")
    from fedrt.server.deployment.daemon import run_coordinator

    run_coordinator(folder, bind, stop_event, port)


@app.command()
def status(folder: ServerDirectoryOption = DEFAULT_SERVER_DIRECTORY) -> None:
    """Show sites, models, rounds and time left. Exits with 1 if the coordinator is not running.

    Example: fedrt server status
    """
    from fedrt.server.deployment.state import ServerStatus, load_coordinator
    from fedrt.server.deployment.status_text import format_server_status

    coordinator, server_status = load_coordinator(folder), ServerStatus.load_or_default(folder)
    typer.echo(format_server_status(coordinator, server_status))
    raise typer.Exit(0 if server_status.is_running else 1)
