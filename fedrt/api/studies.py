"""API functions that load, simulate and report a study on one workstation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrt.api.context import (
    StrPath,
    collect_warnings,
    preserve_torch_settings,
    public_api,
    to_path,
)
from fedrt.client.networks.spec import NetworkFactory
from fedrt.server.state.status import StatusCallback
from fedrt.shared.config.study import ALL, MAX_SITES, Study, StudyManifest
from fedrt.shared.errors import FedrtError

if TYPE_CHECKING:
    from fedrt.client.config import SiteSettings
    from fedrt.server.state.results import StudyResults

StudyLike = Study | StrPath | Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """A finished run and the paths of its outputs.

    Attributes:
        folder: The run directory.
        warnings: The warnings of the call that returned it, such as excluded scans.
    """

    folder: Path
    warnings: tuple[str, ...] = ()

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def scores(self) -> Path:
        return self.folder / "scores.csv"

    @property
    def comparisons(self) -> Path:
        return self.folder / "comparisons.csv"

    @property
    def verdicts(self) -> Path:
        return self.folder / "verdicts.csv"

    @property
    def models(self) -> Path:
        return self.folder / "models"

    @cached_property
    def advice(self) -> dict[str, str | None]:
        """The recommended strategy for each site, or None if no model has the minimum score."""
        from fedrt.server.analysis.verdicts import recommend_models

        recommendations = recommend_models(load_results(self.folder))
        return {entry.site: entry.strategy for entry in recommendations if entry.structure == ALL}


@public_api()
def load_study(study: StudyLike) -> Study:
    """Load and validate a study.

    Args:
        study: The path of a study file, a mapping with the same keys, or a `Study`.

    Returns:
        The study, with the defaults of its task and recipe applied.

    Raises:
        FedrtError: The file cannot be read, or a setting is invalid.
    """
    if isinstance(study, Study):
        return study
    if isinstance(study, Mapping):
        return Study.from_dict(dict(study), source_description="This study")
    return Study.from_toml_file(to_path(study))


@public_api()
def simulate(
    study: StudyLike,
    sites: Mapping[str, StrPath] | int,
    *,
    out: StrPath,
    split: StrPath | None = None,
    networks: Mapping[str, NetworkFactory] | None = None,
    device: str | None = None,
    threads: int | None = None,
    watch: StatusCallback = lambda status: None,
) -> Run:
    """Run a study on this workstation, or resume the run in `out`.

    Args:
        study: Any value that `load_study` accepts.
        sites: Each site's data directory or site.toml, by name. With `split`, the site count.
        out: The run directory.
        split: A single cohort to partition by patient into `sites` sites.
        networks: Factories of custom networks, by name.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. Overrides each site's setting.
        threads: CPU threads per site. By default, the available cores are divided among sites.
        watch: Called with the run's status whenever it changes.

    Returns:
        The finished run.

    Raises:
        FedrtError: An argument or the data is invalid, or a site failed.
    """
    from fedrt.simulations.in_process import run_in_process

    manifest, settings = configure_simulation(study, sites, split, networks, device, threads)
    with preserve_torch_settings(), collect_warnings() as warnings:
        run_in_process(manifest, settings, to_path(out), watch, split=split is not None)
    return Run(to_path(out), tuple(warnings))


@public_api()
def demo(
    preset: str = "male-pelvis",
    *,
    out: StrPath,
    deployed: bool = False,
    device: str | None = None,
    threads: int | None = None,
    watch: StatusCallback = lambda status: None,
) -> Run:
    """Run or resume a study on four phantom hospitals.

    Args:
        preset: `"breast"`, `"female-pelvis"`, `"male-pelvis"` or `"cbct-to-ct"`.
        out: The run directory.
        deployed: Run the coordinator and the sites as separate processes, over local TLS.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. Overrides each site's setting.
        threads: CPU threads per site. By default, the available cores are divided among sites.
        watch: Called with the run's status whenever it changes.

    Returns:
        The finished run.

    Raises:
        FedrtError: An argument is invalid, or a site failed.
    """
    from fedrt.client.config import SiteSettings
    from fedrt.simulations.demo import set_up_demo
    from fedrt.simulations.in_process import run_in_process

    SiteSettings().with_device(device, threads)  # validate before generating phantoms
    with preserve_torch_settings(), collect_warnings() as warnings:
        manifest, settings = set_up_demo(preset, to_path(out))
        settings = {name: site.with_device(device, threads) for name, site in settings.items()}
        if deployed:
            from fedrt.simulations.local_cluster import run_on_local_cluster

            run_on_local_cluster(manifest, settings, to_path(out), watch)
        else:
            run_in_process(manifest, settings, to_path(out), watch)
    return Run(to_path(out), tuple(warnings))


@public_api()
def report(run: StrPath) -> Run:
    """Regenerate a finished run's report and tables from its stored results.

    Args:
        run: The run directory.

    Returns:
        The run.

    Raises:
        FedrtError: `run` contains no finished run, or its results are corrupt.
    """
    from fedrt.server.report import write_report

    run_directory = to_path(run)
    write_report(load_results(run_directory), run_directory)
    return Run(run_directory)


def load_results(run_directory: Path) -> StudyResults:
    from fedrt.server.state.results import RESULTS_FILE, StudyResults

    if not (run_directory / RESULTS_FILE).is_file():
        raise FedrtError(
            f"{run_directory} contains no finished run.",
            code="run-not-finished",
            hint="Check the path, or resume the run.",
        )
    return StudyResults.load(run_directory / RESULTS_FILE)


def configure_simulation(
    study: StudyLike,
    sites: Mapping[str, StrPath] | int,
    split: StrPath | None,
    networks: Mapping[str, NetworkFactory] | None,
    device: str | None,
    threads: int | None,
) -> tuple[StudyManifest, dict[str, SiteSettings]]:
    """Return the manifest and each site's settings, for a simulation or its dry run."""
    from fedrt.simulations.markers import has_phantom_marker, has_simulated_cbct_marker

    loaded_study = load_study(study)
    if isinstance(sites, int) and split is not None:
        if not 1 <= sites <= MAX_SITES:
            raise FedrtError(
                f"sites: expected at least 1 and at most {MAX_SITES}, got {sites}.",
                code="invalid-settings",
            )
        sites = {f"site-{index + 1}": split for index in range(sites)}
    elif not isinstance(sites, Mapping) or split is not None:
        raise FedrtError(
            "`sites` must be a mapping, or a site count together with `split`.",
            code="invalid-arguments",
            hint='Pass sites={"north": "data/north"}, or sites=3 and split="data".',
        )
    settings = [
        load_site_settings(data, None, networks, device, threads) for data in sites.values()
    ]
    data_directories = [site.data for site in settings if site.data]
    manifest = StudyManifest.from_study(
        loaded_study,
        list(sites),
        phantoms=any(map(has_phantom_marker, data_directories)),
        simulated_cbct=any(map(has_simulated_cbct_marker, data_directories)),
    )
    return manifest, dict(zip(manifest.sites, settings, strict=True))


def load_site_settings(
    data_path: StrPath,
    site_file: StrPath | None,
    networks: Mapping[str, NetworkFactory] | None,
    device: str | None,
    threads: int | None,
) -> SiteSettings:
    from fedrt.client.config import SiteSettings

    settings = SiteSettings.from_data_path(to_path(data_path), to_path(site_file))
    return settings.with_device(device, threads).with_networks(networks or {})
