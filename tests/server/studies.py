"""Synthetic study results: per-patient scores that tests can read, summarized as by a site."""

import numpy as np
from scipy import stats

from fedrt.client.privacy.disclosure import summarize_scores
from fedrt.client.privacy.outcomes import StudyScores
from fedrt.client.training.scores import ScoreSeries
from fedrt.server.state.results import ArmRecord, StudyResults, TrainingCounters, TrialRecord
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary, Plan
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.shared.schema.summaries import (
    MetricSpec,
    Moments,
    Quartiles,
    SignedRankStatistics,
    StrategyVariant,
)
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.stages import build_trials

DICE = MetricSpec(name="dice", title="Dice", unit="", better="higher", step=0.001, margin=0.02)
HD95 = MetricSpec(name="hd95", title="HD95", unit="mm", better="lower", step=0.1)
VOLUME = MetricSpec(name="volume", title="Volume difference", unit="%", better="zero", step=1)
MAE = MetricSpec(
    name="mae", title="MAE", unit="HU", better="lower", step=0.1, margin=2, geometric=True
)
SSIM = MetricSpec(name="ssim", title="SSIM", unit="", better="higher", step=0.001, geometric=True)
METRIC_FROM_ERROR = {
    "dice": lambda error: 1 - error,
    "hd95": lambda error: 60 * error,
    "volume": lambda error: -90 * error,
    "mae": lambda error: 250 * error,
    "ssim": lambda error: 1 - error,
}
STRUCTURES = ("Bladder", "Rectum", "Prostate")
RELATIVE_ERROR_BY_STRATEGY = {
    "multi-site": 1,
    "third-party": 1.15,
    "single-site": 1.6,
    "fine-tune": 0.98,
    "pooled": 0.97,
    "source": 1.9,
    "combined": 1.2,
    "uncorrected": 4,
}
GEOMETRY = GeometrySummary(spacing_mm=(3, 1, 1), extent_mm=(300, 500, 500))
PLAN = Plan(
    spacing_mm=(3, 1.5, 1.5),
    patch=(24, 32, 32),
    windows_hu=((-200, 250),),
    network="unet",
    channels=(8, 16),
    strides=((2, 2, 2),),
    dropout=0,
)


def make_moments(values, by_seed=()):
    sd = np.std(values, ddof=1) if len(values) > 1 else 0
    return Moments(n_patients=len(values), mean=np.mean(values), sd=sd, by_seed=tuple(by_seed))


def make_quartiles(values, step=1e-9):
    q1, median, q3 = np.round(np.quantile(values, [0.25, 0.5, 0.75]) / step) * step
    return Quartiles(q1=q1, median=median, q3=q3)


def make_signed_ranks(differences, method="auto"):
    nonzero = differences[differences != 0]
    ranks = stats.rankdata(abs(nonzero))
    return SignedRankStatistics(
        n_nonzero=len(nonzero),
        signed_sum=np.sign(nonzero) @ ranks,
        square_sum=ranks @ ranks,
        p=stats.wilcoxon(nonzero, method=method).pvalue if len(nonzero) else 1,
    )


def make_site_summary(study, values, *, volumes=(), min_patients=5):
    """Summarize {variant: {metric: array[seed, structure, patient]}}. NaN means no contour.

    Patient `index` is tested in fold `index % study.folds + 1`.
    """
    names = study.structures or ("all",)
    series = [
        ScoreSeries(
            variant, [_make_score_table(by_metric, seed, names) for seed in range(len(first_array))]
        )
        for variant, by_metric in values.items()
        for first_array in [next(iter(by_metric.values()))]
    ]
    scores = StudyScores(
        study=study,
        metrics=tuple(next(iter(values.values()))),
        series=series,
        volumes_cm3=list(volumes),
        scan_kinds_by_patient=dict.fromkeys(series[0].scores_by_seed[0], frozenset()),
        fold_by_patient={
            patient: int(patient[1:]) % study.folds + 1 for patient in series[0].scores_by_seed[0]
        },
    )
    return summarize_scores(scores, min_patients=min_patients)


def _make_score_table(values_by_metric, seed_index, structures):
    table = {}
    for metric, values in values_by_metric.items():
        for name, row in zip(structures, values[seed_index].tolist(), strict=True):
            for patient, value in enumerate(row):
                if value == value:
                    table.setdefault(f"p{patient:03}", {}).setdefault(name, {})[metric.name] = value
    return table


def make_study_results(manifest, summaries, patient_counts, **overrides):
    cpu = HardwareSummary(kind="cpu")
    sites = {
        site: EnrolledSite(
            n_patients=patient_count, n_scans=patient_count + 2, geometry=GEOMETRY, hardware=cpu
        )
        for site, patient_count in patient_counts.items()
    }
    fields = {"split": False, "dropped": (), "arms": ()} | overrides
    return StudyResults(
        version="0.1.0", manifest=manifest, plan=PLAN, sites=sites, summaries=summaries, **fields
    )


def make_single_site_results(scores, *, metric=DICE, min_patients=5, **settings):
    """Make the results of one site, `here`, from {strategy: array[seed, structure, patient]}."""
    _, structure_count, patient_count = next(iter(scores.values())).shape
    study = Study(structures=STRUCTURES[:structure_count], **settings)
    values = {StrategyVariant(base=name): {metric: array} for name, array in scores.items()}
    summary = make_site_summary(study, values, min_patients=min_patients)
    return make_study_results(
        StudyManifest(study=study, sites=("here",)), {"here": summary}, {"here": patient_count}
    )


def make_synthetic_study(
    patient_counts,
    *,
    score_only=(),
    dropped=(),
    phantoms=False,
    split=False,
    min_patients=5,
    outlier_site=None,
    **settings,
):
    """Return results and patient scores, {site: {(strategy, structure, metric): array}}.

    `outlier_site` contours the second structure larger, which only its local models learn.
    """
    rng = np.random.default_rng(0)
    is_synthesis = settings.get("task") == "cbct-to-ct"
    study = Study(**{"structures": () if is_synthesis else STRUCTURES, "folds": 2} | settings)
    manifest = StudyManifest(
        study=study, sites=tuple(patient_counts), score_only=score_only, phantoms=phantoms
    )
    arms = build_study_arms(manifest).values()
    metrics = (MAE, SSIM) if is_synthesis else (DICE, HD95, VOLUME)
    summaries, scores = {}, {}
    for site, patient_count in patient_counts.items():
        if site in dropped:
            continue
        case_difficulty = rng.gamma(4, 0.025, (len(study.structures) or 1, patient_count))
        values = {}
        for variant, seed_count in _count_seeds_by_variant(arms, site, is_synthesis).items():
            error = (
                _compute_relative_error(variant, patient_count)
                * case_difficulty
                * rng.lognormal(0, 0.02, (seed_count, 1, 1))
            )
            error = np.tanh(error * rng.lognormal(0, 0.2, error.shape))
            if site == outlier_site and (
                variant.origin or variant.base not in ("single-site", "fine-tune")
            ):
                error[:, 1] += 0.1
            values[variant] = {metric: METRIC_FROM_ERROR[metric.name](error) for metric in metrics}
        volumes = [
            {
                name: rng.normal(60, 8) * (1.5 if (site, index) == (outlier_site, 1) else 1)
                for index, name in enumerate(study.structures)
            }
            for _ in range(patient_count)
        ]
        summaries[site] = make_site_summary(
            study, values, volumes=volumes, min_patients=min_patients
        )
        scores[site] = {
            (variant.name, structure, metric.name): row
            for variant, by_metric in values.items()
            for metric, array in by_metric.items()
            for structure, row in (
                *zip(study.structures, array.mean(0), strict=False),
                ("all", array.mean((0, 1))),
            )
        }
    records = tuple(_make_arm_record(arm, study, patient_counts, rng) for arm in arms)
    return make_study_results(
        manifest, summaries, patient_counts, split=split, dropped=dropped, arms=records
    ), scores


def _count_seeds_by_variant(arms, site, has_baseline):
    """Count the seeds of each variant, in the order in which `site` scores them."""
    seed_counts = {}
    for arm in arms:
        if site in arm.scorers:
            reference_variants = [StrategyVariant(base="multi-site", subgroup=arm.variant.subgroup)]
            for variant in reference_variants * arm.variant.specific + [arm.variant]:
                seed_counts[variant] = max(seed_counts.get(variant, 1), arm.seed_index)
    return seed_counts | {StrategyVariant(base="uncorrected"): 1} if has_baseline else seed_counts


def _compute_relative_error(variant, patient_count):
    available_count = patient_count // 2
    fraction = (
        min(variant.size or available_count, available_count) / available_count
        if variant.size
        else 1
    )
    if variant.base == "single-site" and not variant.origin:
        return 0.8 + 8 / max(1, fraction * available_count)
    return (
        RELATIVE_ERROR_BY_STRATEGY[variant.base]
        * fraction**-0.15
        * (1.1 if variant.specific else 1)
    )


def _make_arm_record(arm, study, patient_counts, rng):
    rounds, steps = range(1, arm.schedule.rounds + 1), arm.schedule.steps
    counters_by_site = {}
    for site in arm.trainers:
        patient_count = patient_counts.get(site, sum(patient_counts.values()))
        patient_count = (patient_count + arm.fold - 1) // 2 if arm.fold else patient_count
        if arm.variant.size and site not in arm.full_data_sites:
            patient_count = min(patient_count, arm.variant.size)
        samples = steps * arm.schedule.batch_size
        counters_by_site[site] = TrainingCounters(
            n_patients=patient_count, steps=steps, samples=samples
        )
    trials = [trial for trial in build_trials(arm, study) if trial.stage]
    selected_index = rng.integers(len(trials) or 1)
    # Only `single-site` has not converged by the last round.
    decay_rate = 2 if arm.variant.base == "single-site" else 12
    remaining_error = {index: np.exp(-decay_rate * index / len(rounds)) for index in rounds}
    best_score, score_range = (0.9, 0.5) if study.structures else (-25, 60)
    has_recall_retraining = study.experiments.rescue and arm.is_local and arm.fold == 1
    return ArmRecord(
        id=arm.id,
        strategy=arm.strategy,
        fold=arm.fold,
        rounds_done=len(rounds),
        counters_by_site=counters_by_site,
        losses={index: rng.normal(0.2 + remaining_error[index], 0.005) for index in rounds},
        validation={
            index: best_score + score_range * rng.normal(-remaining_error[index], 0.001)
            for index in rounds[::-4]
        },
        chosen_round=len(rounds) or None,
        scored=True,
        seed_index=arm.seed_index,
        scorers=arm.scorers,
        trials=tuple(
            TrialRecord(
                init_index=trial.init_index,
                learning_rate=trial.schedule.learning_rate,
                rounds_done=1,
                won=index == selected_index,
            )
            for index, trial in enumerate(trials)
        ),
        chosen_on="validation" if trials else None,
        collapsed=study.structures[-1:] if has_recall_retraining else (),
    )
