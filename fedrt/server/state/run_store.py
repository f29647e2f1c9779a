"""The run directory: all state that the coordinator needs to resume after an interruption."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from fedrt.server.state.results import RESULTS_FILE, ArmRecord
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.daemon import load_optional_record
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import write_atomically
from fedrt.shared.model.file import MODEL_FILE_SUFFIX
from fedrt.shared.records import AddedKey, Record, VersionedRecord, serialize_as
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import Arm

RUN_FILE = "run.json"
TABLE_FILES = ("scores.csv", "comparisons.csv", "verdicts.csv")
OUTPUT_NAMES = ("arms", "models", "figures", "report.html", RESULTS_FILE, *TABLE_FILES)


class RunRecord(VersionedRecord):
    id: str
    manifest: Annotated[StudyManifest, serialize_as("charter")]
    split: bool = False
    dropped: tuple[str, ...] = ()
    sites: dict[str, EnrolledSite] | None = None
    plan: Plan | None = None  # once this is set, the study is fixed
    # Reasons by strategy. Stored when training ends, since a site summarizes only one selection.
    omitted_strategies: Annotated[dict[str, str], AddedKey(legacy_value={})] = Field(
        default_factory=dict
    )


class RunStore:
    """Reads and writes a run directory. Hold `lock_directory` on it while using this."""

    def __init__(self, run_directory: Path, run: RunRecord) -> None:
        self.run_directory = run_directory
        self.run = run
        self.manifest_arms = build_study_arms(run.manifest)  # raises if the sites cannot run it

    @classmethod
    def open(cls, run_directory: Path, manifest: StudyManifest, *, split: bool = False) -> Self:
        """Resume the run in `run_directory`, or start one. Use `run.manifest` afterwards."""
        if (run_directory / RUN_FILE).exists():
            run = RunRecord.load(run_directory / RUN_FILE)
            manifest = resolve_resumed_manifest(run_directory, manifest)
            changes = list(_iter_config_changes(run.manifest.model_dump(), manifest.model_dump()))
            if not changes:
                return cls(run_directory, run)
            if run.plan:
                raise FedrtError(
                    f"{run_directory} contains a different study: {'; '.join(changes)}.",
                    code="study-changed",
                    hint="Undo the change to resume it, or choose another --out.",
                )
        elif existing_names := [name for name in OUTPUT_NAMES if (run_directory / name).exists()]:
            raise FedrtError(
                f"{run_directory} contains {existing_names[0]}, but is not a run directory.",
                code="output-exists",
                hint="Choose another --out.",
            )
        store = cls(
            run_directory, RunRecord(id=secrets.token_hex(8), manifest=manifest, split=split)
        )
        store.update_run()
        return store

    def update_run(self, **fields: Any) -> None:
        self.run = self.run.model_copy(update=fields)
        self.run.save(self.run_directory / RUN_FILE)

    def register_enrollments(self, enrollments: dict[str, EnrolledSite]) -> None:
        """Replace the sites' earlier enrollments. The next `update_run` stores them."""
        self.run = self.run.model_copy(update={"sites": (self.run.sites or {}) | enrollments})

    def drop_site(self, site: str) -> None:
        """Continue without `site`. Its completed rounds remain part of the models.

        The next `update_run` makes this final, so a drop that the sites refuse is not stored.
        """
        if site not in self.run.manifest.sites:
            raise FedrtError(
                f"{site} is not in this run: {', '.join(self.run.manifest.sites)}.",
                code="unknown-site",
            )
        dropped = tuple(sorted({*self.run.dropped, site}))
        if not any(arm.trainers for arm in self._list_arms_excluding(dropped)):
            raise FedrtError(
                f"Without {site}, this study has too few training sites.",
                code="too-few-sites",
                hint="Wait for the site to reconnect.",
            )
        self.run = self.run.model_copy(update={"dropped": dropped})

    @property
    def active_sites(self) -> tuple[str, ...]:
        """The sites that have not been dropped."""
        return tuple(site for site in self.run.manifest.sites if site not in self.run.dropped)

    def list_active_arms(self) -> list[Arm]:
        return self._list_arms_excluding(self.run.dropped)

    def _list_arms_excluding(self, dropped_sites: tuple[str, ...]) -> list[Arm]:
        def filter_active(sites: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(site for site in sites if site not in dropped_sites)

        return [
            replace(arm, trainers=filter_active(arm.trainers), scorers=scorers)
            for arm in self.manifest_arms.values()
            if (scorers := filter_active(arm.scorers)) and arm.variant.origin not in dropped_sites
        ]

    def load_arm_record(self, arm: Arm) -> ArmRecord:
        path = self._get_arm_directory(arm.id) / "record.json"
        if path.exists():
            return ArmRecord.load(path)
        return ArmRecord(
            id=arm.id,
            strategy=arm.strategy,
            fold=arm.fold,
            seed_index=arm.seed_index,
            scorers=arm.scorers,
        )

    def read_checkpoint(self, arm: Arm, round_number: int) -> bytes:
        return self._get_checkpoint_path(arm.id, round_number).read_bytes()

    def commit_record(self, record: ArmRecord, weights: bytes | None = None) -> None:
        """Store a round, then delete the checkpoints that are no longer needed."""
        if weights:
            write_atomically(self._get_checkpoint_path(record.id, record.rounds_done), weights)
        record.save(self._get_arm_directory(record.id) / "record.json")
        needed_rounds = () if record.scored else (record.rounds_done, record.best_round)
        needed_paths = {
            self._get_checkpoint_path(record.id, round_number) for round_number in needed_rounds
        }
        # Once the arm is scored, also delete the checkpoints of its stages.
        pattern = f"**/*{MODEL_FILE_SUFFIX}" if record.scored else f"*{MODEL_FILE_SUFFIX}"
        for path in set(self._get_arm_directory(record.id).glob(pattern)) - needed_paths:
            path.unlink()

    def _get_arm_directory(self, arm_id: str) -> Path:
        return self.run_directory / "arms" / arm_id

    def _get_checkpoint_path(self, arm_id: str, round_number: int) -> Path:
        return self._get_arm_directory(arm_id) / f"round-{round_number}{MODEL_FILE_SUFFIX}"


def resolve_resumed_manifest(run_directory: Path, manifest: StudyManifest) -> StudyManifest:
    """Give the keys that the user's study omits the values of the run in `run_directory`.

    A changed default then does not prevent resuming. A run without a plan is not fixed yet, and
    so contributes no values.
    """
    run = load_optional_record(RunRecord, run_directory / RUN_FILE)
    if not (run and run.plan):
        return manifest
    study = _copy_explicit_keys(manifest.study, run.manifest.study)
    return manifest.model_copy(update={"study": study})


def _copy_explicit_keys[Table: Record](requested: Table, stored: Table) -> Table:
    """Return `stored` with the keys that are set in `requested`, recursively."""
    overrides = {}
    for key in requested.model_fields_set:
        value = getattr(requested, key)
        is_table = isinstance(value, Record)
        overrides[key] = _copy_explicit_keys(value, getattr(stored, key)) if is_table else value
    return stored.model_copy(update=overrides)


def _iter_config_changes(
    stored: dict[str, Any], requested: dict[str, Any], prefix: str = ""
) -> Iterator[str]:
    for key, stored_value in stored.items():
        if isinstance(stored_value, dict):
            yield from _iter_config_changes(
                stored_value, requested[key], "" if key == "study" else f"{prefix}{key}."
            )
        elif stored_value != requested[key]:
            yield f"{prefix}{key} was {stored_value} and is now {requested[key]}"
