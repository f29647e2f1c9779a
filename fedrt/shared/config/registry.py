"""The installed strategies and tasks, with their traits, read from their files without importing.

The study schema validates against these. It is in a lower layer than the strategies, and a
coordinator has neither torch nor any task's dependencies.
"""

import ast
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TomlTable = dict[str, Any]

_PACKAGE_DIRECTORY = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class StrategyTraits:
    """What other modules need to know of a strategy.

    A strategy file may declare `TRAITS = StrategyTraits(...)`, with literal keyword arguments only.

    Attributes:
        priority: The order of preference in recommendations, lowest first: the federation's model,
            then whichever costs a site least. A site's default is the first that it scored.
        color: The strategy's color in figures.
        description: Its model as a site sees it. May contain `{start}` and `{sources}`.
        is_default: A study without `strategies` runs it.
        is_simulation_only: It trains on pooled patients, so it is never deployed or recommended.
        is_external: Its model is trained without the site that uses it.
        holds_out_site: It trains on all folds of the other sites.
        needs_sources: The study must list `sources`.
        has_full_data_sources: `experiments.sizes` does not reduce the source sites' patients.
        is_fine_tuned: It continues from the model of `fine_tune.start`.
        is_fine_tune_start: It is a valid value of `fine_tune.start`.
        is_federated_reference: All sites train it. `experiments.subgroups` varies it.
        is_local_reference: One site trains it from scratch. `experiments.cross_site` scores it.
        is_source_reference: Only the sources train it. Improvements are relative to it.
    """

    priority: int = 100
    color: str = "#6A3D9A"
    description: str = ""
    is_default: bool = False
    is_simulation_only: bool = False
    is_external: bool = False
    holds_out_site: bool = False
    needs_sources: bool = False
    has_full_data_sources: bool = False
    is_fine_tuned: bool = False
    is_fine_tune_start: bool = False
    is_federated_reference: bool = False
    is_local_reference: bool = False
    is_source_reference: bool = False


@dataclass(frozen=True)
class TaskTraits:
    """The contents of defaults.toml in a task's directory."""

    has_structures: bool
    networks: list[str]  # built-in networks; the first is the default
    recipes: dict[str, TomlTable] = field(default_factory=dict)  # each in the shape of a study file
    on_slices: bool = False  # the network's input is one whole axial slice
    takes_own_networks: bool = False  # custom networks are allowed

    def list_default_tables(self, recipe: str, structures: object) -> list[TomlTable]:
        """List the tables of defaults for `recipe` and `structures`, highest precedence last."""
        names = [recipe, f"{recipe}-breast"] if "breast" in str(structures).casefold() else [recipe]
        recipe_tables = [self.recipes[name] for name in names if name in self.recipes]
        return [{"plan": {"network": self.networks[0]}}, *recipe_tables]


def _read_strategy_traits(path: Path) -> StrategyTraits:
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign(targets=[ast.Name("TRAITS")], value=ast.Call(keywords=keywords)):
                return StrategyTraits(
                    **{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                )
    return StrategyTraits()


TRAITS_BY_STRATEGY = {
    path.stem.replace("_", "-"): _read_strategy_traits(path)
    for path in sorted(_PACKAGE_DIRECTORY.glob("strategies/[a-z]*.py"))
}
STRATEGY_NAMES = tuple(TRAITS_BY_STRATEGY)
TRAITS_BY_TASK = {
    path.parent.name.replace("_", "-"): TaskTraits(**tomllib.loads(path.read_text("utf-8")))
    for path in sorted(_PACKAGE_DIRECTORY.glob("client/tasks/*/defaults.toml"))
}


def select_strategies(
    predicate: Callable[[StrategyTraits], bool], names: Collection[str] = STRATEGY_NAMES
) -> tuple[str, ...]:
    """Return the strategies among `names` whose traits satisfy `predicate`, by priority."""
    by_priority = sorted(TRAITS_BY_STRATEGY.items(), key=lambda item: item[1].priority)
    return tuple(name for name, traits in by_priority if name in names and predicate(traits))


FEDERATED_REFERENCE = select_strategies(lambda traits: traits.is_federated_reference)[0]
LOCAL_REFERENCE = select_strategies(lambda traits: traits.is_local_reference)[0]
SOURCE_REFERENCE = select_strategies(lambda traits: traits.is_source_reference)[0]
