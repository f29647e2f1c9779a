"""Options shared by several commands."""

from pathlib import Path
from typing import Annotated

import typer

DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: any GPU, else cpu.")
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=1024,
        metavar="N",
        help="CPU threads for each site. Default: the available cores, divided among sites.",
    ),
]
SiteFileOption = Annotated[
    Path | None,
    typer.Option("--site", metavar="FILE", help="A site.toml: aliases, networks, DICOM rules."),
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="List the models and their cost, without training.")
]
