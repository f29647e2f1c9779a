"""Commands that apply a trained model: `predict` and `evaluate`."""

import gc
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

import fedrt
from fedrt.cli.options import DeviceOption, SiteFileOption, ThreadsOption

app = typer.Typer()

ModelPathArgument = Annotated[
    Path, typer.Argument(help="A model file, or a directory of folds to use as an ensemble.")
]


@app.command("predict")
def run_prediction(
    model: ModelPathArgument,
    scans: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A scan, or a directory of scans.")
    ],
    out: Annotated[Path, typer.Option(help="Output directory, with a subdirectory per patient.")],
    site: SiteFileOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Predict contours or a synthetic CT, in the format of the input scans.

    Example: fedrt predict runs/1/models/multi-site export/ --out contours
    """
    # Importing torch allocates many long-lived objects. Scanning them for garbage, on import and
    # at exit, would take a fifth of the time of one prediction.
    gc.disable()
    import_module("fedrt.client.inference.predictor")

    gc.freeze()
    gc.enable()
    fedrt.predict(
        model, scans, out=out, site=site, device=device, threads=threads, on_scan=_print_prediction
    )


@app.command("evaluate")
def run_evaluation(
    model: ModelPathArgument,
    data: Annotated[
        Path, typer.Argument(help="Patients with reference contours, or with CBCT and CT.")
    ],
    out: Annotated[Path, typer.Option(help="Output directory for cases.csv and scores.csv.")],
    run: Annotated[
        Path | None,
        typer.Option(help="The model's run directory, if the model was moved out of it."),
    ] = None,
    new_patients: Annotated[
        bool,
        typer.Option(
            "--new-patients", help="Declare that the model did not train on these patients."
        ),
    ] = False,
    site: SiteFileOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Score a model on your patients. No patient is scored by a model that trained on them.

    Example: fedrt evaluate runs/1/models/multi-site data/north --out north-scores
    """
    from rich.progress import Progress

    from fedrt.cli.progress import stderr_console
    from fedrt.cli.tables import print_evaluation

    with Progress(
        console=stderr_console, transient=True, disable=not stderr_console.is_terminal
    ) as progress:
        task_id = progress.add_task("Scoring", total=None)
        evaluation = fedrt.evaluate(
            model,
            data,
            out=out,
            run=run,
            new_patients=new_patients,
            site=site,
            device=device,
            threads=threads,
            progress=lambda completed, total: progress.update(
                task_id, completed=completed, total=total
            ),
        )
    print_evaluation(evaluation)


def _print_prediction(prediction: fedrt.Prediction) -> None:
    from fedrt.cli.progress import stderr_console, stdout_console

    if prediction.error:
        stderr_console.print(f"{prediction.name}: no prediction. {prediction.error}", style="red")
    else:
        stdout_console.print(f"{prediction.name}: {prediction.files[0].parent}")
    for warning in prediction.warnings:
        stderr_console.print(f"  Warning: {warning}", style="yellow")
