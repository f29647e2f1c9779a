"""Per-scan scores of every arm at one site, and their aggregation by strategy."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fedrt.client.dataset.partitions import PatientPartitions, ScansByPatient
from fedrt.client.training.scores import (
    ArmScores,
    PatientScores,
    Scores,
    ScoreSeries,
    average_scores,
)
from fedrt.client.training.task import Task
from fedrt.shared.config.registry import FEDERATED_REFERENCE
from fedrt.shared.errors import ErrorCode, SiteError
from fedrt.shared.records import VersionedRecord
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm

ScanScores = dict[str, dict[str, Scores]]  # by patient, then scan
type SubgroupsByScan = dict[tuple[str, str], frozenset[str]]  # by patient and label


class _SummarizedStrategies(VersionedRecord):
    names: tuple[str, ...]


class ScoreStore:
    def __init__(
        self,
        task: Task,
        partitions: PatientPartitions,
        work_directory: Path,
        check_interrupt: Callable[[], None],
    ) -> None:
        self._task = task
        self._partitions = partitions
        self._work_directory = work_directory
        self._check_interrupt = check_interrupt

    def has_scores(self, model_id: str) -> bool:
        return self._get_scores_path(model_id).exists()

    def score_patients(
        self, model_id: str, scans_by_patient: ScansByPatient, score_case: Callable[[Any], Scores]
    ) -> None:
        scan_scores = {}
        for patient, scans in scans_by_patient.items():
            self._check_interrupt()
            scan_scores[patient] = {
                scan.label: score_case(scan.preprocessed_case) for scan in scans
            }
        ArmScores(scans=scan_scores).save(self._get_scores_path(model_id))

    def load_series(self, arms: Iterable[Arm]) -> list[ScoreSeries]:
        """Load all scores. Every arm must be scored, so that no two totals can be subtracted."""
        arms_by_variant: dict[StrategyVariant, list[Arm]] = defaultdict(list)
        for arm in arms:
            arms_by_variant[arm.variant].append(arm)
        tables_by_variant: dict[StrategyVariant, list[ScanScores]] = {}
        for variant, variant_arms in arms_by_variant.items():
            if unscored_ids := [
                arm.model_id for arm in variant_arms if not self.has_scores(arm.model_id)
            ]:
                if variant.origin:
                    continue  # that site did not release its model
                raise SiteError(
                    ErrorCode.STATE_LOST, f"{unscored_ids[0]} has not been scored here."
                )
            scores_by_seed: dict[int, ScanScores] = defaultdict(dict)
            for arm in variant_arms:
                scores_by_seed[arm.seed_index] |= ArmScores.load(
                    self._get_scores_path(arm.model_id)
                ).scans
            tables_by_variant[variant] = [scores_by_seed[seed] for seed in sorted(scores_by_seed)]
        for baseline in self._task.baselines:
            if not self.has_scores(baseline):
                self.score_patients(
                    baseline,
                    dict(self._partitions.scans_by_patient),
                    partial(self._task.score_baseline, baseline),
                )
            tables_by_variant[StrategyVariant(base=baseline)] = [
                ArmScores.load(self._get_scores_path(baseline)).scans
            ]
        subgroups_by_scan = self._select_summarized_scans(tables_by_variant)
        series = [
            entry
            for variant, tables in tables_by_variant.items()
            for entry in self._iter_subgroup_series(variant, tables, subgroups_by_scan)
        ]
        self._freeze_strategies(tuple(entry.variant.name for entry in series))
        return series

    def _freeze_strategies(self, names: tuple[str, ...]) -> None:
        """Allow one selection per run: a summary covers the patients that all of it could score."""
        path = self._work_directory / "summarized.json"
        if not path.exists():
            _SummarizedStrategies(names=names).save(path)
        elif set(frozen_names := _SummarizedStrategies.load(path).names) != set(names):
            raise SiteError(
                ErrorCode.AGAINST_POLICY,
                f"This run was summarized for {frozen_names}, so {names} cannot be.",
                hint="Start a new run.",
            )

    def _select_summarized_scans(
        self, tables_by_variant: dict[StrategyVariant, list[ScanScores]]
    ) -> SubgroupsByScan:
        """Select the preprocessed scans, and those that all strategies scored before an upgrade.

        Preprocessing may now reject the latter, but a finished run keeps its summary: a second one
        without a patient would disclose that patient's scores.
        """
        scored_keys = [
            {(patient, label) for patient, scores in table.items() for label in scores}
            for variant, tables in tables_by_variant.items()
            if not variant.subgroup
            for table in tables
        ]
        common_keys = set.intersection(*scored_keys) if scored_keys else set()
        return dict.fromkeys(common_keys, frozenset[str]()) | {
            (patient, scan.label): scan.subgroups
            for patient, scans in self._partitions.scans_by_patient.items()
            for scan in scans
        }

    def _iter_subgroup_series(
        self, variant: StrategyVariant, tables: list[ScanScores], subgroups_by_scan: SubgroupsByScan
    ) -> Iterator[ScoreSeries]:
        """Yield the series on all scans and, as references for subgroup models, per subgroup."""
        yield ScoreSeries(
            variant, [_average_by_patient(table, subgroups_by_scan) for table in tables]
        )
        if variant.name == FEDERATED_REFERENCE:
            for subgroup in self._task.study.experiments.subgroups:
                keys = {key for key, names in subgroups_by_scan.items() if subgroup in names}
                yield ScoreSeries(
                    StrategyVariant(base=variant.base, subgroup=subgroup),
                    [_average_by_patient(table, keys) for table in tables],
                )

    def _get_scores_path(self, model_id: str) -> Path:
        return self._work_directory / model_id / "scores.json"


def _average_by_patient(table: ScanScores, scan_keys: Container[tuple[str, str]]) -> PatientScores:
    means = {
        patient: average_scores(
            scores for label, scores in scores_by_label.items() if (patient, label) in scan_keys
        )
        for patient, scores_by_label in table.items()
    }
    return {patient: scores for patient, scores in means.items() if scores}
