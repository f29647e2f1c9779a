"""The `fedrt client` commands."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedrt.api.context import translate_errors
from fedrt.shared.errors import FedrtError

app = typer.Typer(
    no_args_is_help=True,
    help="Take part as a hospital.\n\n"
    "Example: fedrt client join Zurich.invitation --data /data/export",
)

DEFAULT_SITE_DIRECTORY = Path.home() / "fedrt-site"
SiteDirectoryOption = Annotated[
    Path,
    typer.Option(
        "--folder",
        envvar="FEDRT_SITE",
        help="The site's state directory.",
        metavar="DIR",
        show_default="~/fedrt-site",
    ),
]


@app.command()
def join(
    invitation: Annotated[Path, typer.Argument(help="The coordinator's invitation file.")],
    data: Annotated[
        Path | None, typer.Option(help="The directory of this hospital's scans.", metavar="DIR")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Default: NAME.request.", metavar="FILE")] = None,
    folder: SiteDirectoryOption = DEFAULT_SITE_DIRECTORY,
) -> None:
    """Create this hospital's key and settings, and a join request to send back. Works offline.

    Example: fedrt client join Zurich.invitation --data /data/export
    """
    from fedrt.client.deployment.join import join_federation
    from fedrt.client.deployment.preflight import validate_site_device
    from fedrt.shared.filesystem import encode_file_name
    from fedrt.shared.schema.invitation import Invitation

    parsed_invitation = Invitation.from_file(invitation)
    request = join_federation(folder, parsed_invitation, data)
    out = out or Path(f"{encode_file_name(request.site)}.request")
    request.save(out)
    typer.echo(
        f"Created the site {request.site}, "
        f"for the coordinator at {parsed_invitation.coordinator.url}.\n"
        f"Invitation fingerprint: {parsed_invitation.fingerprint}\n"
        f"Request fingerprint: {request.fingerprint}\n"
        f"Send {out} to the coordinator as an attachment.\n"
        "Compare both fingerprints with the coordinator's by telephone.\n"
        f"Next: read {folder / 'site.toml'}, then run `fedrt client start`."
    )
    try:
        with translate_errors():
            validate_site_device(folder)
    except FedrtError as error:  # the request is valid on any device
        typer.echo(f"Warning: this site cannot start yet. {error}", err=True)


@app.command()
def start(folder: SiteDirectoryOption = DEFAULT_SITE_DIRECTORY) -> None:
    """Connect to the coordinator, and run approved studies until Ctrl-C.

    Example: fedrt client start
    """
    from fedrt.shared.daemon import configure_logging, install_stop_signal_handlers

    stop_event = install_stop_signal_handlers()
    from fedrt.client.deployment.agent import run_agent, validate_site_setup

    validate_site_setup(folder)
    configure_logging(folder / "connection.log")
    run_agent(folder, stop_event)


@app.command()
def approve(
    yes: Annotated[bool, typer.Option("--yes", help="Approve without asking.")] = False,
    withdraw: Annotated[
        bool, typer.Option("--withdraw", help="Withdraw all approvals, and stop any study.")
    ] = False,
    folder: SiteDirectoryOption = DEFAULT_SITE_DIRECTORY,
) -> None:
    """Show what the pending study would use and release, and approve it. Exits with 1 if not.

    Example: fedrt client approve
    """
    from fedrt.client.deployment import approval
    from fedrt.client.deployment.preflight import validate_site_device

    if withdraw:
        approval.withdraw_from_studies(folder)
        typer.echo("Every approval is withdrawn.")
        return
    manifest = approval.require_pending_study(folder)
    validate_site_device(folder)
    typer.echo(approval.format_approval_request(folder, manifest))
    if not (yes or _prompt_for_approval()):
        raise FedrtError(
            "Not approved, so the coordinator waits.",
            code="not-approved",
            hint="Answer y, or add --yes.",
        )
    approval.approve_study(folder, manifest)
    typer.echo("Approved. `fedrt client status` shows the progress.")


def _prompt_for_approval() -> bool:
    """Ask for approval. Unlike `typer.confirm`, propagate Ctrl-C and treat EOF as no."""
    typer.echo("Approve this study? [y/N] ", nl=False, err=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@app.command()
def status(folder: SiteDirectoryOption = DEFAULT_SITE_DIRECTORY) -> None:
    """Show the connection and the current task. Exits with 1 unless the site is connected.

    Example: fedrt client status
    """
    from fedrt.client.deployment.state import ClientStatus, format_client_status

    client_status = ClientStatus.load_or_default(folder)
    typer.echo(format_client_status(folder, client_status))
    raise typer.Exit(0 if client_status.is_running and not client_status.connection_error else 1)


@app.command()
def audit(
    as_json: Annotated[bool, typer.Option("--json", help="Print every value, as JSON.")] = False,
    folder: SiteDirectoryOption = DEFAULT_SITE_DIRECTORY,
) -> None:
    """List every reply that left this site, and verify the audit log's integrity.

    Example: fedrt client audit
    """
    from fedrt.client.deployment.state import iter_audit_lines

    for line in iter_audit_lines(folder, as_json=as_json):
        typer.echo(line)
