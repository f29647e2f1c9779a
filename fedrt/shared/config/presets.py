"""Preset study files for five anatomies, with TG-263 structure names, and for synthetic CT."""

import json

from fedrt.shared.config.settings import normalize_name, suggest_name
from fedrt.shared.config.study import PRESET_PARTIAL_LENGTH_STRUCTURES, Study
from fedrt.shared.errors import FedrtError

STRUCTURES_BY_PRESET = {
    "thorax": ("Esophagus", "Heart", "Lung_L", "Lung_R", "SpinalCord"),
    "head-neck": ("Brainstem", "SpinalCord", "Bone_Mandible", "Parotid_L", "Parotid_R"),
    "breast": ("Breast_L", "Breast_R", "Heart"),
    "female-pelvis": ("Bladder", "Rectum", "Uterus"),
    "male-pelvis": ("Bladder", "Rectum", "Prostate", "SeminalVes"),
}
CBCT_TO_CT = "cbct-to-ct"
PRESETS = (*STRUCTURES_BY_PRESET, CBCT_TO_CT)

_STUDY_TEMPLATE = """\
# A fedrt study. Only `{required_key}` is required. docs/settings.md lists all settings.

task = "{study.task}"
{structures}
# multi-site    all sites train one model together
# third-party   all other sites train it, and this one only uses it
# single-site   each site trains a model on its data alone
# fine-tune     each site fine-tunes the multi-site model, or the source model if there is one
# source        the sites in `sources` train it, and the others only use it
# combined      the sources and one other site train it, for that site
# pooled        centralized training on all data, as an upper bound (simulation only)
strategies = {strategies}
# sources = ["north", "south"]  # none by default; for source and combined

folds = {study.folds}  # each patient is tested once, by a model that has not seen them
seed = {study.seed}
# validation_share = {study.validation_share}  # of the patients outside the test fold
# recipe = "{study.recipe}"  # or paper, as published; then remove `rounds` and `local_steps` too

[training]
rounds = {study.training.rounds}  # enough for a trial run; on a GPU, use 10 to 50 times as many
local_steps = {study.training.local_steps}  # optimizer steps per site and round
# batch_size = {study.training.batch_size}
# learning_rate = {study.training.learning_rate}
# deterministic = false  # true: bitwise reproducible on a GPU too, but slower
"""

_STRUCTURES_TEMPLATE = """\
# `fedrt check DATA` lists the names in your data.
structures = {}
# Slices beyond the contour of these are unknown in training and scoring. For scores on the whole
# length, as in the papers, empty the list.
partial_length_structures = {}
"""

_SEGMENTATION_TEMPLATE = """\
# loss = "{study.training.loss}"  # dice-ce, jaccard or tversky

[fine_tune]
# start = "{study.fine_tune.start}"  # or third-party
# step_share = {study.fine_tune.step_share}
# rate_share = {study.fine_tune.rate_share}

[plan]
# Spacing, patch and network size follow from the sites' scans and devices, unless set here.
# network = "{study.plan.network}"  # bibnet, unet, or a name that every site lists in its site.toml

[scoring]
# tolerance_mm = {study.scoring.tolerance_mm}  # of surface Dice and added path length
"""

_SYNTHESIS_TEMPLATE = """
[synthesis]
# paired_weight = {study.synthesis.paired_weight}  # 0 disables the loss against the reference CT
# cycle_weight = {study.synthesis.cycle_weight}
# identity_weight = {study.synthesis.identity_weight}
# average_discriminators = false
"""


def resolve_preset_name(name: str) -> str:
    for preset in PRESETS:
        if normalize_name(preset) == normalize_name(name):
            return preset
    raise FedrtError(
        f"There is no preset {name!r}.", code="unknown-preset", hint=suggest_name(name, PRESETS)
    )


def _render_structures(structures: tuple[str, ...]) -> str:
    partial_length_names = [name for name in structures if name in PRESET_PARTIAL_LENGTH_STRUCTURES]
    return _STRUCTURES_TEMPLATE.format(json.dumps(structures), json.dumps(partial_length_names))


def render_preset_study(preset: str) -> str:
    """Return the text of a commented study file for `preset`."""
    structures = STRUCTURES_BY_PRESET.get(resolve_preset_name(preset))
    study = Study(structures=structures) if structures else Study(task=CBCT_TO_CT)
    return (
        _STUDY_TEMPLATE + (_SEGMENTATION_TEMPLATE if structures else _SYNTHESIS_TEMPLATE)
    ).format(
        study=study,
        required_key="structures" if structures else "task",
        structures=_render_structures(structures) if structures else "",
        strategies=json.dumps(study.strategies),
    )
