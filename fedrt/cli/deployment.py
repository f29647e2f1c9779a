"""The commands that run and stop a study on deployed sites."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedrt.cli import client, server
from fedrt.cli.options import DryRunOption
from fedrt.shared.errors import FedrtError

if TYPE_CHECKING:
    from fedrt.server.deployment.state import RunJob

app = typer.Typer()
app.add_typer(server.app, name="server")
app.add_typer(client.app, name="client")


@app.command()
def run(
    study: Annotated[Path, typer.Argument(help="The study file.")],
    out: Annotated[
        Path | None, typer.Option(help="The run directory. Pass it again to resume.")
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A participating site. Default: all admitted sites."),
    ] = None,
    score_only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A site that is scored, and never trains."),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Drop this site permanently. The report records it."),
    ] = None,
    dry_run: DryRunOption = False,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the study.")] = False,
    phantoms: Annotated[
        bool, typer.Option("--phantoms", help="The sites hold generated scans; outputs say so.")
    ] = False,
    folder: server.ServerDirectoryOption = server.DEFAULT_SERVER_DIRECTORY,
) -> None:
    """Run or resume a study across hospitals. It continues if this terminal closes.

    Example: fedrt run study.toml --out runs/1
    """
    from fedrt.server.deployment.jobs import build_manifest, find_finished_results, submit_job
    from fedrt.shared.config.study import Study

    manifest = build_manifest(
        folder,
        Study.from_toml_file(study),
        None if dry_run and site else out,  # a dry run of named sites needs no coordinator
        sites=site or (),
        score_only=score_only or (),
        phantoms=phantoms,
    )
    if dry_run:
        from fedrt.cli.tables import print_dry_run

        print_dry_run(manifest)
        return
    if not out:
        raise FedrtError(
            "A run needs an output directory.",
            code="missing-option",
            hint="Give it with --out, or add --dry-run.",
        )
    if results := find_finished_results(manifest, out, without or ()):
        from fedrt.cli.tables import print_study_summary

        typer.echo(f"Study {manifest.study.id} has finished.", err=True)
        print_study_summary(results, out)
        return
    job = submit_job(folder, manifest, out, without or ())
    active_sites = (name for name in job.manifest.sites if name not in job.dropped_sites)
    typer.echo(f"Study {job.manifest.study.id} runs on {', '.join(active_sites)}.", err=True)
    if detach:
        return
    try:
        _monitor_job(job)
    except KeyboardInterrupt:
        typer.echo(
            "The study continues. Repeat this command to monitor it; `fedrt stop` stops it.",
            err=True,
        )
        raise


def _monitor_job(job: RunJob) -> None:
    from fedrt.cli.progress import display_progress, stderr_console
    from fedrt.cli.tables import print_study_summary
    from fedrt.server.deployment.jobs import wait_for_job

    with display_progress() as on_status:
        results = wait_for_job(job, on_status, stderr_console.print)
    print_study_summary(results, job.run_directory)


@app.command()
def stop(run: Annotated[Path, typer.Argument(help="The run directory.")]) -> None:
    """Stop a study and release the hospitals' devices. `fedrt run` resumes it.

    Example: fedrt stop runs/1
    """
    from fedrt.server.deployment.jobs import stop_study

    if stop_study(run):
        typer.echo("Stopped. Connected sites release their devices within seconds.")
    else:
        typer.echo(f"The study in {run} is not running.")
