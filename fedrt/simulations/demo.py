"""The demo: a small study on phantom sites, sized for a few minutes on a CPU."""

from pathlib import Path

from fedrt.client.config import SiteSettings
from fedrt.shared.config.presets import CBCT_TO_CT, STRUCTURES_BY_PRESET, resolve_preset_name
from fedrt.shared.config.study import PlanSettings, Study, StudyManifest, TrainingSettings
from fedrt.simulations.phantoms.writer import write_phantom_sites


def set_up_demo(preset: str, run_directory: Path) -> tuple[StudyManifest, dict[str, SiteSettings]]:
    preset = resolve_preset_name(preset)
    data_directories = write_phantom_sites(preset, run_directory / "phantoms")
    manifest = StudyManifest(
        study=_build_demo_study(preset), sites=tuple(data_directories), phantoms=True
    )
    return manifest, {
        name: SiteSettings.from_data_path(directory) for name, directory in data_directories.items()
    }


def _build_demo_study(preset: str) -> Study:
    if preset == CBCT_TO_CT:
        return Study(
            task=CBCT_TO_CT,
            strategies=("source", "single-site", "combined", "multi-site", "fine-tune"),
            sources=("clinic-a", "clinic-b"),
            folds=2,
            training=TrainingSettings(rounds=36),
        )
    return Study(
        structures=STRUCTURES_BY_PRESET[preset],
        folds=2,
        training=TrainingSettings(rounds=10, local_steps=20, batch_size=2),
        plan=PlanSettings(patch=(32, 32, 24), channels=(16, 32, 48)),
    )
