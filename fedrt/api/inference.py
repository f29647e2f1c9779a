"""Prediction and evaluation with a trained model."""

from collections.abc import Callable, Mapping

from fedrt.api.context import (
    StrPath,
    collect_warnings,
    preserve_torch_settings,
    public_api,
    to_path,
)
from fedrt.api.studies import load_site_settings
from fedrt.client.inference.results import Evaluation, Prediction
from fedrt.client.networks.spec import NetworkFactory
from fedrt.shared.errors import FedrtError


@public_api()
def predict(
    model: StrPath,
    scans: StrPath,
    *,
    out: StrPath,
    site: StrPath | None = None,
    networks: Mapping[str, NetworkFactory] | None = None,
    device: str | None = None,
    threads: int | None = None,
    on_scan: Callable[[Prediction], object] = lambda prediction: None,
) -> list[Prediction]:
    """Write contours or a synthetic CT for each scan, in the scan's format.

    Args:
        model: A model file, or a directory of folds to use as an ensemble.
        scans: The directory of the input scans.
        out: The output directory.
        site: A site.toml with the site's settings.
        networks: Factories of custom networks, by name.
        device: A torch device name, or `"auto"`.
        threads: The number of CPU threads.
        on_scan: Called with each scan's result, including failures.

    Returns:
        One result per scan.

    Raises:
        FedrtError: The model or the settings are invalid, or a scan failed. A failed scan is raised
            only after all other scans are processed.
    """
    from fedrt.client.inference.predictor import predict_scans

    predictions = []
    with preserve_torch_settings(), collect_warnings():
        settings = load_site_settings(scans, site, networks, device, threads)
        for prediction in predict_scans(to_path(model), settings, to_path(out)):
            on_scan(prediction)
            predictions.append(prediction)
    if failed := [prediction for prediction in predictions if prediction.error]:
        raise FedrtError(
            f"{len(failed)} of the {len(predictions)} scans got no prediction. The first "
            f"is {failed[0].name}: {failed[0].error}",
            code="prediction-failed",
        )
    return predictions


@public_api()
def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    out: StrPath,
    run: StrPath | None = None,
    new_patients: bool = False,
    site: StrPath | None = None,
    networks: Mapping[str, NetworkFactory] | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Evaluation:
    """Score a model on local patients, using only the folds that did not train on each.

    Args:
        model: A model file, or a directory of folds to use as an ensemble.
        data: The directory of the scans and their references.
        out: The output directory for the CSV files.
        run: The directory of the model's run, whose records list the training patients. A model
            names no patients. By default, the parents of `model` are searched.
        new_patients: Declares that no patient in `data` trained the model.
        site: A site.toml with the site's settings.
        networks: Factories of custom networks, by name.
        device: A torch device name, or `"auto"`.
        threads: The number of CPU threads.
        progress: Called with the number of completed patients and the total.

    Returns:
        The paths of the CSV files, and the summary rows.

    Raises:
        FedrtError: The training patients are unknown, `out` already has results, or no patient can
            be scored.
    """
    from fedrt.client.inference.evaluation import evaluate_model

    with preserve_torch_settings(), collect_warnings():
        return evaluate_model(
            to_path(model),
            load_site_settings(data, site, networks, device, threads),
            to_path(out),
            run_directory=to_path(run),
            new_patients=new_patients,
            report_progress=progress,
        )
