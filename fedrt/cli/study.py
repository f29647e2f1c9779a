"""Commands that create, simulate and report a study on one workstation."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedrt
from fedrt.api.context import to_path
from fedrt.cli.options import DeviceOption, DryRunOption, ThreadsOption
from fedrt.shared.errors import FedrtError

if TYPE_CHECKING:
    from fedrt.server.state.status import StatusCallback

app = typer.Typer()

_PHANTOM_PRESETS = "breast, female-pelvis, male-pelvis or cbct-to-ct."
PresetArgument = Annotated[str, typer.Argument(help=f"thorax, head-neck, {_PHANTOM_PRESETS}")]
RUN_DIRECTORY_HELP = "The run directory. Pass it again to resume."


@app.command("demo")
def run_demo(
    out: Annotated[Path, typer.Option(help=RUN_DIRECTORY_HELP)],
    preset: Annotated[str, typer.Argument(help=_PHANTOM_PRESETS)] = "male-pelvis",
    deployed: Annotated[
        bool, typer.Option("--deployed", help="Use separate processes, over TLS on this machine.")
    ] = False,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Run a complete study on four phantom hospitals.

    Example: fedrt demo breast --out runs/demo
    """
    with _monitor_run(out) as status_callback:
        fedrt.demo(
            preset,
            out=out,
            deployed=deployed,
            device=device,
            threads=threads,
            watch=status_callback,
        )


@app.command("init")
def write_study_file(
    preset: PresetArgument,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("study.toml"),
) -> None:
    """Write a commented study file.

    Example: fedrt init male-pelvis
    """
    from fedrt.shared.config.presets import render_preset_study
    from fedrt.shared.filesystem import write_atomically

    text = render_preset_study(preset)
    if out.exists():
        raise FedrtError(
            f"{out} already exists.", code="output-exists", hint="Choose another file with --out."
        )
    write_atomically(out, text)
    typer.echo(f"Wrote {out}. Review it, then pass it to `fedrt simulate` or `fedrt run`.")


@app.command("simulate")
def simulate_study(
    study: Annotated[Path, typer.Argument(help="The study file.")],
    out: Annotated[Path | None, typer.Option(help=RUN_DIRECTORY_HELP)] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DATA", help="A site, and its data directory or site.toml."),
    ] = None,
    split: Annotated[
        Path | None, typer.Option(metavar="DATA", help="A single cohort to partition by patient.")
    ] = None,
    sites: Annotated[int | None, typer.Option(min=1, help="The site count for --split.")] = None,
    dry_run: DryRunOption = False,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Run or resume a study on this workstation.

    Example: fedrt simulate study.toml --site a=ct/a --site b=ct/b --out run
    """
    site_paths_or_count: dict[str, Path] | int
    if split and sites and not site:
        site_paths_or_count = sites
    elif site and not (split or sites):
        site_paths_or_count = _parse_site_options(site)
    else:
        raise FedrtError(
            "The site options are missing or conflict.",
            code="invalid-arguments",
            hint="Pass --site NAME=DATA for each site, or --split DATA with --sites N.",
        )
    if dry_run:
        from fedrt.api.studies import configure_simulation
        from fedrt.cli.progress import format_duration
        from fedrt.cli.tables import print_dry_run
        from fedrt.simulations.dry_run import estimate_wall_time_s, measure_site_costs

        manifest, settings = configure_simulation(
            study, site_paths_or_count, split, {}, device, threads
        )
        costs = measure_site_costs(manifest, settings, split=bool(split))
        print_dry_run(manifest, costs)
        duration = format_duration(estimate_wall_time_s(manifest, settings, costs))
        typer.echo(f"Training and scoring will take about {duration} on this workstation.")
    elif out:
        with _monitor_run(out) as status_callback:
            fedrt.simulate(
                study,
                site_paths_or_count,
                out=out,
                split=split,
                device=device,
                threads=threads,
                watch=status_callback,
            )
    else:
        raise FedrtError(
            "--out is missing.",
            code="invalid-arguments",
            hint="Pass the run directory with --out, or add --dry-run.",
        )


@app.command("report")
def regenerate_report(run: Annotated[Path, typer.Argument(help="The run directory.")]) -> None:
    """Regenerate a run's report and tables from its stored results.

    Example: fedrt report runs/1
    """
    _print_run_summary(fedrt.report(run).folder)


@contextmanager
def _monitor_run(run_directory: Path) -> Iterator[StatusCallback]:
    from fedrt.cli.progress import display_progress, install_warning_handler

    install_warning_handler()
    try:
        with display_progress() as status_callback:
            yield status_callback
    except KeyboardInterrupt:
        typer.echo("Stopped. Repeat the command to resume from the last round.", err=True)
        raise
    _print_run_summary(run_directory)


def _print_run_summary(run_directory: Path) -> None:
    from fedrt.api.studies import load_results
    from fedrt.cli.tables import print_study_summary

    print_study_summary(load_results(run_directory), run_directory)


def _parse_site_options(option_values: list[str]) -> dict[str, Path]:
    paths_by_site = {}
    for name, path in map(_parse_site_option, option_values):
        if name in paths_by_site:
            raise FedrtError(
                f"--site {name} is given twice.",
                code="invalid-arguments",
                hint="Use a unique name for each site.",
            )
        paths_by_site[name] = path
    return paths_by_site


def _parse_site_option(option_value: str) -> tuple[str, Path]:
    """Parse NAME=DATA. Both may contain `=`, so prefer the split whose path exists."""
    candidates = [
        (option_value[:index], to_path(option_value[index + 1 :]))
        for index, character in enumerate(option_value[:-1])
        if character == "="
    ]
    if not candidates:
        raise FedrtError(
            f"--site {option_value} is not of the form NAME=DATA.",
            code="invalid-arguments",
            hint="Example: --site north=data/north.",
        )
    return next((candidate for candidate in candidates if candidate[1].exists()), candidates[0])
