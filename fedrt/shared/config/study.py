"""The schema of the study file, and the manifest that a site approves."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveInt, ValidationInfo, model_validator

from fedrt.shared.config.registry import (
    FEDERATED_REFERENCE,
    LOCAL_REFERENCE,
    SOURCE_REFERENCE,
    STRATEGY_NAMES,
    TRAITS_BY_TASK,
    select_strategies,
)
from fedrt.shared.config.settings import (
    SettingsTable,
    create_choice_validator,
    normalize_name,
    normalize_structure_name,
    suggest_name,
)
from fedrt.shared.records import AddedKey, compute_digest

ALL = "all"  # the total over sites or structures
MAX_SITES = 100
MAX_STRUCTURES = 64

DEFAULT_STRATEGIES = select_strategies(lambda traits: traits.is_default)
FINE_TUNE_STARTS = select_strategies(lambda traits: traits.is_fine_tune_start)
BUILT_IN_NETWORKS = tuple(name for task in TRAITS_BY_TASK.values() for name in task.networks)
SUBGROUPS = ("CT", "CBCT", "supine", "prone")
PRESET_PARTIAL_LENGTH_STRUCTURES = ("Esophagus", "SpinalCord", "Rectum")


def validate_name(name: str) -> str:
    """Validate a site or structure name, and return it without surrounding whitespace."""
    name = name.strip()
    if not (normalize_name(name) and name.isprintable() and len(name) <= 64):
        raise ValueError(
            f"{name!r:.80} is not a valid name. Use 1 to 64 characters, with a letter or digit."
        )
    if normalize_name(name) == ALL:
        raise ValueError(f"{name!r} is reserved for the totals in the tables. Choose another name.")
    return name


def validate_network_name(name: str) -> str:
    """Return a built-in network's canonical name, or a custom network's lowercase name."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9 _-]{0,63}", name := name.strip().lower()):
        raise ValueError(
            f"{name!r:.80} is not a network name. Use letters, digits and hyphens, such as "
            "`my-segresnet`. Import paths belong under [networks] in each site.toml."
        )
    key = normalize_name(name)
    for built_in_name in BUILT_IN_NETWORKS:
        if key == normalize_name(built_in_name):
            return built_in_name
        # Detect transposed, doubled or undoubled letters. Edit distance would also reject
        # `unetr` and `vnet`, which are not typos.
        if (
            set(key) == set(normalize_name(built_in_name))
            and abs(len(key) - len(normalize_name(built_in_name))) < 2
        ):
            raise ValueError(f"{name!r} is unknown. Did you mean `{built_in_name}`?")
    return name


def _validate_unique_structures(names: tuple[str, ...]) -> tuple[str, ...]:
    return _validate_unique_keys(names, list(map(normalize_structure_name, names)))


def _validate_unique_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return _validate_unique_keys(names, list(map(normalize_name, names)))


def _validate_unique_keys(names: tuple[str, ...], keys: list[str]) -> tuple[str, ...]:
    if duplicates := [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1]:
        raise ValueError(f"{duplicates[0]!r} is listed twice. Keep one.")
    return names


def _resolve_structure_names(names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    """Return `names` with the spelling and order of `structures`, so that the id ignores both."""
    if not (structures := info.data.get("structures")):
        return names  # another validator reports the cause
    keys = list(map(normalize_structure_name, names))
    for name, key in zip(names, keys, strict=True):
        # A preset's entry may remain after the user has replaced `structures`.
        is_from_preset = name in PRESET_PARTIAL_LENGTH_STRUCTURES
        if not (is_from_preset or key in map(normalize_structure_name, structures)):
            raise ValueError(
                f"{name!r} is not in `structures`. Add it there, or remove it here. "
                f"{suggest_name(name, structures)}"
            )
    return tuple(name for name in structures if normalize_structure_name(name) in keys)


def _sort_unique_sizes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(sizes)))


DisplayName = Annotated[str, AfterValidator(validate_name)]
UniqueNames = AfterValidator(_validate_unique_names)
StrategyName = Annotated[str, create_choice_validator(*STRATEGY_NAMES)]
NetworkName = Annotated[str, AfterValidator(validate_network_name)]
SpacingMm = Annotated[float, Field(ge=0.1, le=50)]
PatchSideLength = Annotated[int, Field(ge=1, le=1024)]
ChannelCounts = Annotated[
    tuple[Annotated[int, Field(ge=1, le=1024)], ...], Field(min_length=2, max_length=7)
]
DropoutRate = Annotated[float, Field(ge=0, le=0.9)]
LearningRate = Annotated[float, Field(gt=0, le=1)]
LossWeight = Annotated[float, Field(ge=0, le=1000)]
StrategyNames = Annotated[tuple[StrategyName, ...], Field(max_length=16), UniqueNames]


class TrainingSettings(SettingsTable):
    rounds: int = Field(default=20, ge=1, le=100_000, description="The number of training rounds.")
    local_steps: int = Field(
        default=25,
        ge=1,
        le=100_000,
        description="The number of optimizer steps per site and round.",
    )
    batch_size: int = Field(
        default=8, ge=1, le=64, description="The number of patches or slices per batch."
    )
    optimiser: Annotated[str, create_choice_validator("muon", "adam")] = Field(
        default="muon",
        description="`muon` uses Muon for hidden kernels and AdamW elsewhere; `adam` uses no Muon.",
    )
    learning_rate: LearningRate = Field(
        default=0.02, description="The peak learning rate of the schedule."
    )
    loss: Annotated[str, create_choice_validator("dice-ce", "jaccard", "tversky")] = Field(
        default="dice-ce", description="The segmentation loss."
    )
    checkpoint: Annotated[str, create_choice_validator("best", "last")] = Field(
        default="best",
        description="Whether to keep the round with the best validation score, or the last.",
    )
    transfer: Annotated[str, create_choice_validator("float16", "float32")] = Field(
        default="float16",
        description="`float16` sends 16-bit kernels and 8-bit updates; `float32` is lossless.",
    )
    deterministic: bool = Field(
        default=False,
        description="Whether to make GPU training bitwise reproducible, at a cost in speed.",
    )


class FineTuneSettings(SettingsTable):
    start: Annotated[str, create_choice_validator(*FINE_TUNE_STARTS)] = Field(
        default=FEDERATED_REFERENCE,
        description="The model to fine-tune, which defaults to `source` if the study has that "
        "strategy.",
    )
    step_share: float = Field(
        default=0.25,
        gt=0,
        le=10,
        description="The fine-tuning steps, as a fraction of the training steps.",
    )
    rate_share: float = Field(
        default=0.2,
        gt=0,
        le=10,
        description="The fine-tuning learning rate, as a fraction of `learning_rate`.",
    )


class PlanSettings(SettingsTable):
    """Overrides of the derived plan. Triples are x, y, z, as in the papers."""

    network: NetworkName = Field(
        default="bibnet",
        description="A built-in network, or a custom one that every site lists under `[networks]`.",
    )
    dropout: DropoutRate = Field(default=0.0, description="The dropout probability.")
    spacing_mm: tuple[SpacingMm, SpacingMm, SpacingMm] | None = Field(
        default=None,
        description="The voxel spacing (x, y, z), derived from the sites' scans if unset.",
    )
    patch: tuple[PatchSideLength, PatchSideLength, PatchSideLength] | None = Field(
        default=None,
        description="The patch size in voxels (x, y, z), derived from scans and devices if unset.",
    )
    channels: ChannelCounts | None = Field(
        default=None,
        description="The channel count of each level, derived from the sites' devices if unset.",
    )

    @property
    def has_custom_network(self) -> bool:
        return self.network not in BUILT_IN_NETWORKS


class SynthesisSettings(SettingsTable):
    """Settings of `cbct-to-ct`. Loss weights are relative to an adversarial weight of 1."""

    cycle_weight: LossWeight = Field(
        default=2.0, description="The weight of the L1 cycle-consistency loss."
    )
    identity_weight: LossWeight = Field(
        default=0.0, description="The weight of the L1 identity loss."
    )
    paired_weight: LossWeight = Field(
        default=100.0,
        description="The weight of the L1 loss on slices with a reference CT; 0 trains unpaired.",
    )
    pool_size: int = Field(
        default=16,
        ge=0,
        le=64,
        description="The number of earlier generated images that each discriminator replays.",
    )
    average_discriminators: bool = Field(
        default=False,
        description="Whether discriminators are averaged across sites, as generators are.",
    )


class ScoringSettings(SettingsTable):
    tolerance_mm: float = Field(
        default=2.0, gt=0, le=50, description="The tolerance of surface Dice and added path length."
    )
    primary: str | None = Field(
        default=None,
        max_length=64,
        description="The metric that verdicts are based on; if unset, `dice` or `mae` by task.",
    )
    margin: float | None = Field(
        default=None,
        gt=0,
        description="The non-inferiority margin; if unset, the default of the primary metric.",
    )
    minimum_score: Annotated[float | None, AddedKey(legacy_value=None)] = Field(
        default=None,
        description="The worst mean of the primary metric at which a model is still advised; if "
        "unset, a Dice of 0.5 or an MAE of 100 HU, whichever metric is primary.",
    )
    max_difference: Annotated[float | None, AddedKey(legacy_value=None)] = Field(
        default=None,
        gt=0,
        description="The most by which two models can differ on one patient, which equivalence "
        "and non-inferiority require; if unset, the range of the primary metric, if it has one.",
    )


class ExperimentSettings(SettingsTable):
    seeds: int = Field(
        default=1,
        ge=1,
        le=20,
        description="How many times each model is trained, so that intervals include training "
        "noise.",
    )
    sizes: Annotated[
        tuple[PositiveInt, ...], Field(max_length=20), AfterValidator(_sort_unique_sizes)
    ] = Field(
        default=(), description="Training set sizes, in patients per site, for a learning curve."
    )
    size_strategies: StrategyNames = Field(
        default=(),
        description="The strategies that `sizes` applies to; all of the study's if empty.",
    )
    repeats: int = Field(
        default=1,
        ge=1,
        le=20,
        description="How many times each size is trained, with different patients and seeds.",
    )
    subgroups: Annotated[
        tuple[Annotated[str, create_choice_validator(*SUBGROUPS)], ...],
        Field(max_length=4),
        UniqueNames,
    ] = Field(default=(), description="Subgroups of scans that get a dedicated `multi-site` model.")
    starts: int = Field(
        default=1,
        ge=1,
        le=32,
        description="The number of weight initializations to try before continuing with the best.",
    )
    learning_rates: tuple[LearningRate, ...] = Field(
        default=(),
        max_length=32,
        description="Learning rates to search by successive halving for each site-specific model.",
    )
    rescue: bool = Field(
        default=False,
        description="Whether to retrain with the Tversky loss if a structure is never detected.",
    )
    cross_site: bool = Field(
        default=False,
        description="Whether to score each released single-site model at the other sites.",
    )


class Study(SettingsTable):
    task: Annotated[str, create_choice_validator(*TRAITS_BY_TASK)] = Field(
        default="segmentation", description="What the models learn."
    )
    structures: Annotated[
        tuple[DisplayName, ...],
        Field(max_length=MAX_STRUCTURES),
        AfterValidator(_validate_unique_structures),
    ] = Field(default=(), description="The structures to segment, required for `segmentation`.")
    partial_length_structures: Annotated[
        tuple[DisplayName, ...],
        Field(max_length=MAX_STRUCTURES),
        AfterValidator(_validate_unique_structures),
        AfterValidator(_resolve_structure_names),
        AddedKey(legacy_value=[]),
    ] = Field(
        default=(),
        description="The structures that are contoured over part of their length: slices beyond "
        "the contour are unknown in the loss and the scores.",
    )
    strategies: Annotated[
        tuple[StrategyName, ...], Field(min_length=1, max_length=16), UniqueNames
    ] = Field(default=DEFAULT_STRATEGIES, description="The training strategies to compare.")
    sources: Annotated[tuple[DisplayName, ...], Field(max_length=MAX_SITES), UniqueNames] = Field(
        default=(),
        description="The sites that `source` and `combined` train on; all others are targets.",
    )
    folds: int = Field(
        default=5,
        ge=2,
        le=20,
        description="The number of cross-validation folds, split by patient.",
    )
    validation_share: float = Field(
        default=0.125,
        ge=0,
        le=0.5,
        description="The fraction of the patients outside the test fold used for validation.",
    )
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**32,
        description="The seed of the splits, the initial weights and the sampling.",
    )
    recipe: Annotated[str, create_choice_validator("fast", "paper")] = Field(
        default="fast",
        description="The set of defaults: `paper` has the published hyperparameters.",
    )
    training: TrainingSettings = TrainingSettings()
    fine_tune: FineTuneSettings = FineTuneSettings()
    plan: PlanSettings = PlanSettings()
    synthesis: SynthesisSettings = SynthesisSettings()
    scoring: ScoringSettings = ScoringSettings()
    experiments: ExperimentSettings = ExperimentSettings()

    @property
    def id(self) -> str:
        return compute_digest(self)[:16]

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, table: Any) -> Any:
        """Fill in the defaults of the task and recipe. Values in `table` take precedence."""
        table = cls.normalize_keys(table)
        if not isinstance(table, dict):
            return table
        tasks = {normalize_name(task): task for task in TRAITS_BY_TASK}
        task = tasks.get(normalize_name(str(table.get("task"))), "segmentation")
        recipe = normalize_name(str(table.get("recipe", "fast")))
        defaults = TRAITS_BY_TASK[task].list_default_tables(recipe, table.get("structures"))
        strategies = table.get("strategies")
        if isinstance(strategies, list | tuple) and SOURCE_REFERENCE in map(
            normalize_name, map(str, strategies)
        ):
            defaults.append({"fine_tune": {"start": SOURCE_REFERENCE}})
        for layer in reversed(defaults):
            for key, values in layer.items():
                table_type: Any = cls.model_fields[key].annotation
                overrides = table.get(key, {})
                overrides = (
                    overrides.model_dump(exclude_unset=True)
                    if isinstance(overrides, table_type)
                    else overrides
                )
                table[key] = (
                    values | table_type.normalize_keys(overrides)
                    if isinstance(overrides, dict)
                    else overrides
                )
        return table

    @model_validator(mode="wrap")
    @classmethod
    def _mark_defaults_unset(cls, table: Any, handler: Callable[[Any], Self]) -> Self:
        """Limit `model_fields_set` to the keys in `table`. A resumed run supplies the others."""
        study = handler(table)
        if isinstance(table := cls.normalize_keys(table), dict):
            study.model_fields_set.intersection_update(table)
            for key, value in study:
                if isinstance(value, SettingsTable):
                    subtable = value.normalize_keys(table.get(key, {}))
                    keys = subtable if isinstance(subtable, dict) else subtable.model_fields_set
                    value.model_fields_set.intersection_update(keys)
        return study

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if conflict := next(self._iter_conflicts(), None):
            raise ValueError(conflict)
        return self

    def _iter_conflicts(self) -> Iterator[str]:
        traits, experiments = TRAITS_BY_TASK[self.task], self.experiments
        if traits.has_structures and not self.structures:
            yield 'structures: the list is empty. Add a line like structures = ["Heart"].'
        if not traits.has_structures and (
            self.structures or experiments.rescue or experiments.subgroups
        ):
            yield f"`{self.task}` has no `structures`, `rescue` or `subgroups`. Remove them."
        if self.partial_length_structures and not self.structures:
            yield "partial_length_structures: the study has no `structures`. Remove the key."
        is_custom_allowed = traits.takes_own_networks and self.plan.has_custom_network
        if not (is_custom_allowed or self.plan.network in traits.networks):
            yield f"plan.network: `{self.task}` takes {' or '.join(traits.networks)}."
        dependents = select_strategies(lambda traits: traits.needs_sources, self.strategies)
        if dependents and not self.sources:
            yield f'sources: required by `{dependents[0]}`. Example: sources = ["north"].'
        requirements = [(name, "`size_strategies` names") for name in experiments.size_strategies]
        requirements += [
            (self.fine_tune.start, f"`{name}` starts from")
            for name in select_strategies(lambda traits: traits.is_fine_tuned, self.strategies)
        ]
        requirements += [(FEDERATED_REFERENCE, "`subgroups` vary")] * bool(experiments.subgroups)
        requirements += [(LOCAL_REFERENCE, "`cross_site` scores")] * experiments.cross_site
        for strategy, reason in requirements:
            if strategy not in self.strategies:
                yield f"strategies: {reason} `{strategy}`. Add that strategy."


class StudyManifest(SettingsTable):
    """A study and its participating sites: the unit that a hospital approves."""

    study: Study
    sites: Annotated[
        tuple[DisplayName, ...], Field(min_length=1, max_length=MAX_SITES), UniqueNames
    ]
    score_only: tuple[DisplayName, ...] = Field(default=(), max_length=MAX_SITES)  # among `sites`
    phantoms: bool = False  # the data are synthetic, and every output is labeled so
    simulated_cbct: bool = False  # likewise, for CBCT that was simulated from patients' CT

    @classmethod
    def from_study(cls, study: Study, sites: Sequence[str], **extra_fields: object) -> Self:
        """Build a manifest, raising `FedrtError` if the site names are invalid."""
        return cls.from_dict(
            {"study": study, "sites": sites} | extra_fields, source_description="These sites"
        )

    @property
    def training_sites(self) -> tuple[str, ...]:
        return tuple(site for site in self.sites if site not in self.score_only)

    @property
    def source_sites(self) -> tuple[str, ...]:
        keys = set(map(normalize_name, self.study.sources))
        return tuple(site for site in self.training_sites if normalize_name(site) in keys)

    @property
    def target_sites(self) -> tuple[str, ...]:
        """The sites that get site-specific models: the training sites that are not sources."""
        sources = self.source_sites
        return tuple(site for site in self.training_sites if site not in sources)

    @model_validator(mode="after")
    def _validate_site_roles(self) -> Self:
        for name in self.study.sources:
            if normalize_name(name) not in map(normalize_name, self.training_sites):
                raise ValueError(
                    f"sources: {name} is not a training site. "
                    f"{suggest_name(name, self.training_sites)}"
                )
        if not self.target_sites:
            raise ValueError("every site is a source or is score-only. Add a target site.")
        return self
