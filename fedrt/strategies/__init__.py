"""Strategies: each is one module with `TRAITS` and a pure function `build_arms(manifest)`.

The file name is the strategy's name. The first line of its docstring describes it in the report.
"""

from importlib import import_module
from types import ModuleType

from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import FedrtError
from fedrt.strategies.core.arm import Arm
from fedrt.strategies.core.experiments import iter_experiment_arms

MAX_ARMS = 20_000
MAX_SUMMARY_CELLS = 1_200  # so that a site's summary fits in a message


def build_study_arms(manifest: StudyManifest) -> dict[str, Arm]:
    """Build every arm of a study, by id. The coordinator and each site compute the same arms.

    Raises:
        FedrtError: The study exceeds `MAX_ARMS` or `MAX_SUMMARY_CELLS`, or a strategy rejects it.
    """
    arms = {}
    for strategy in manifest.study.strategies:
        for base_arm in build_strategy_arms(strategy, manifest):
            arms.update({arm.id: arm for arm in iter_experiment_arms(base_arm, manifest)})
            if len(arms) > MAX_ARMS:
                raise FedrtError(
                    f"This study has over {MAX_ARMS:,} models.",
                    code="study-too-large",
                    hint="Use fewer folds, sizes or seeds.",
                )
    structure_count = len(manifest.study.structures) + 1
    if len({arm.variant for arm in arms.values()}) * structure_count > MAX_SUMMARY_CELLS:
        raise FedrtError(
            f"This study would report over {MAX_SUMMARY_CELLS:,} strategy-structure pairs.",
            code="study-too-large",
            hint="Use fewer sizes or structures, or disable `cross_site`.",
        )
    return arms


def build_strategy_arms(strategy: str, manifest: StudyManifest) -> list[Arm]:
    """Call the `build_arms` function of one strategy.

    Args:
        strategy: A name in `STRATEGY_NAMES`.
        manifest: The study and its sites.

    Returns:
        The strategy's arms, without those that `[experiments]` adds.

    Raises:
        FedrtError: The strategy cannot run on these sites.
    """
    return _import_strategy_module(strategy).build_arms(manifest)


def get_strategy_description(strategy: str) -> str:
    """Return the first line of the strategy module's docstring."""
    return (_import_strategy_module(strategy).__doc__ or "").strip().partition("\n")[0]


def _import_strategy_module(strategy: str) -> ModuleType:
    return import_module(f"{__name__}.{strategy.replace('-', '_')}")
