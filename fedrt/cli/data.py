"""Commands that validate and generate data: `check`, `import-kit` and `pseudo-cbct`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedrt.cli.options import SiteFileOption

app = typer.Typer()


@app.command("check")
def check_data(
    data: Annotated[
        Path | None,
        typer.Argument(help="A directory or zip archive of scans. Default: `data` in site.toml."),
    ] = None,
    study: Annotated[
        Path | None, typer.Option(help="Check for this study's structures.", metavar="FILE")
    ] = None,
    site: SiteFileOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    export: Annotated[
        Path | None, typer.Option(help="Write the usable scans here as NIfTI.", metavar="DIR")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Report and cache directory. Default: ~/.cache/fedrt.", metavar="DIR"),
    ] = None,
) -> None:
    """List the scans in an export and report their problems. Works offline.

    Example: fedrt check /data/export --study study.toml --site site.toml
    """
    from fedrt.client.check import command

    result = command.run_data_check(
        data,
        study=study,
        site_file=site,
        output_directory=out,
        export_directory=export,
        report_progress=_print_check_progress,
    )
    typer.echo(result.json if as_json else result.text)


def _print_check_progress(completed_count: int, total_count: int) -> None:
    if sys.stderr.isatty():
        line = f"Read {completed_count} of {total_count} scans"
        typer.echo(
            f"{line if completed_count < total_count else ' ' * len(line)}\r", nl=False, err=True
        )


@app.command("import-kit")
def generate_import_kit(
    out: Annotated[Path, typer.Option(help="A new directory.", metavar="DIR")],
    site: SiteFileOption = None,
) -> None:
    """Write a phantom CT with contours of known volume, to test a planning system's import.

    Example: fedrt import-kit --out kit
    """
    from fedrt.client.config import SiteSettings
    from fedrt.simulations.phantoms.import_kit import SIGN_OFF_FILENAME, write_import_kit

    write_import_kit(out, (SiteSettings.from_toml_file(site) if site else SiteSettings()).dicom)
    typer.echo(
        f"Import each directory in {out}, and compare the result with {out / SIGN_OFF_FILENAME}."
    )


@app.command("pseudo-cbct")
def generate_pseudo_cbct(
    data: Annotated[Path, typer.Argument(help="A directory or zip archive of CT scans.")],
    out: Annotated[Path, typer.Option(help="A new directory.", metavar="DIR")],
    profile: Annotated[
        str,
        typer.Option(help="obi: HU-calibrated. xvi: uncalibrated, shaded, noisy.", metavar="NAME"),
    ] = "obi",
    seed: Annotated[
        int, typer.Option(help="Seed of the noise and ring artifacts.", metavar="N")
    ] = 0,
    site: SiteFileOption = None,
) -> None:
    """Copy a cohort, adding a simulated CBCT with the same contours for each CT.

    Example: fedrt pseudo-cbct data/north --out data/north-cbct --profile xvi
    """
    from fedrt.client.config import SiteSettings
    from fedrt.simulations.cbct.cohort import write_pseudo_cbct

    settings = SiteSettings.from_data_path(data, site)
    scan_count = write_pseudo_cbct(
        settings, out, profile=profile, seed=seed, report_progress=typer.echo
    )
    typer.echo(f"CBCT scans generated: {scan_count}. Next: fedrt check {out}")
