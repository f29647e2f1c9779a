"""The rows of verdicts.csv: what each comparison of the primary metric shows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from fedrt.server.analysis.claims import (
    FAILURE_MARGINS,
    GainClaims,
    GainSample,
    bound_failure_rate,
    estimate_patients_for_finding,
    estimate_patients_for_verdict,
    evaluate_family,
)
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.statistics import ALPHA
from fedrt.server.analysis.tables import ComparisonRow, ScoreRow
from fedrt.shared.config.study import ALL
from fedrt.shared.schema.summaries import MetricSpec

ComparisonKey = tuple[str, str, str, str]  # site, structure, strategy, reference


class Verdict(StrEnum):
    """The conclusion on two strategies."""

    BETTER = "better"
    EQUIVALENT = "equivalent within the margin"
    WORSE = "worse"
    UNUSABLE = "both below the minimum score"
    UNKNOWN = "not enough data"


class ModelFinding(StrEnum):
    """The conclusion on two trained models, for typical patients."""

    SUPERIOR = "superior"
    SIMILAR = "typically similar"
    AHEAD = "ahead"
    BEHIND = "behind"
    UNUSABLE = "both below the minimum score"
    INCONCLUSIVE = "inconclusive"


class VerdictRow(NamedTuple):
    """`strategy` against `reference`. A positive gain means that `strategy` is better."""

    site: str
    structure: str
    metric: str
    strategy: str
    reference: str
    verdict: Verdict = Verdict.UNKNOWN
    n_patients: int | None = None
    gain: float | None = None
    gain_low: float | None = None  # the adjusted interval, with the variance between folds
    gain_high: float | None = None
    p_t_holm: float | None = None  # as in comparisons.csv: without the variance between folds
    margin: float = 0.0
    better_by_margin: bool = False
    non_inferior: bool = False  # in the mean, unobserved failures included
    direction: str = ""  # `ahead` or `behind` if the interval excludes zero
    family: str = ""
    advised: str = ""  # the recommended strategy for this site and structure
    still_improving: bool = False  # true if either model had not converged
    unit: str = ""
    suppressed: bool = False
    data: str = ""
    p_folds_holm: float | None = None  # agrees with `direction`
    patients_needed: int | None = None  # to decide an unknown verdict
    model_finding: ModelFinding = ModelFinding.INCONCLUSIVE
    model_gain_low: float | None = None  # the adjusted interval that agrees with `p_t_holm`
    model_gain_high: float | None = None
    p_model_superior: float | None = None  # adjusted, of a gain above the margin
    typically_non_inferior: bool = False
    failure_rate_high: float | None = None  # of `strategy`, where `reference` succeeds
    model_patients_needed: int | None = None  # to decide an inconclusive finding
    below_minimum: bool = False  # of `strategy`

    @property
    def is_model_superior(self) -> bool:
        return self.model_finding == ModelFinding.SUPERIOR

    @property
    def is_model_better(self) -> bool:
        """Whether the model is significantly ahead, by an estimate of at least the margin."""
        return (self.model_gain_low or 0) > 0 and (self.gain or 0) >= self.margin

    @property
    def is_model_worse(self) -> bool:
        return (self.model_gain_high or 0) < 0 and (self.gain or 0) <= -self.margin


def get_improvement_sign(metric: MetricSpec, means: Iterable[float | None]) -> int:
    """Return 1 if an increase in `metric` is an improvement, and -1 if a decrease is.

    For a metric whose optimum is zero, return 0 if `means` have opposite signs.
    """
    if metric.better != "zero":
        return 1 if metric.better == "higher" else -1
    mean_signs = {mean > 0 for mean in means if mean}
    return 0 if len(mean_signs) > 1 else -1 if True in mean_signs else 1


class VerdictTable:
    """The verdict of each comparison, for either order of its strategies."""

    def __init__(
        self,
        result_index: ResultIndex,
        scores: Iterable[ScoreRow],
        comparisons: Iterable[ComparisonRow],
    ) -> None:
        self._result_index, self._metric = result_index, result_index.metrics[0]
        self._means = {
            (row.site, row.structure, row.strategy, row.metric): row.mean for row in scores
        }
        self._comparisons = {
            self._orient_comparison(comparison): comparison
            for comparison in comparisons
            if comparison.metric == self._metric.name
        }
        self._claims: dict[ComparisonKey, GainClaims | None] = {}
        self._rows: dict[ComparisonKey, VerdictRow] = {}
        self._keys_by_family: dict[tuple[str, str], list[ComparisonKey]] = defaultdict(list)
        for key, comparison in self._comparisons.items():
            self._keys_by_family[comparison.site, comparison.family].append(key)

    def iter_rows(self) -> Iterator[VerdictRow]:
        return (self._build_row(key, comparison) for key, comparison in self._comparisons.items())

    def find_row(
        self, site: str, structure: str, strategy: str, reference: str
    ) -> VerdictRow | None:
        key = site, structure, strategy, reference
        comparison = self._comparisons.get(key) or self._comparisons.get(_reverse_key(key))
        if comparison and key not in self._rows:
            self._rows[key] = self._build_row(key, comparison)
        return self._rows.get(key)

    def find_mean(self, site: str, structure: str, strategy: str) -> float | None:
        return self._means.get((site, structure, strategy, self._metric.name))

    def is_below_minimum(self, site: str, structure: str, strategy: str) -> bool:
        """Check the mean at `site` or, if the site suppressed it, over the other sites."""
        if not (minimum_score := self._result_index.minimum_score):
            return False
        for name in (site, ALL):
            mean = self._means.get((name, structure, strategy, minimum_score.metric.name))
            if mean is not None:
                return not minimum_score.is_met_by(mean)
        return False

    def _orient_comparison(self, row: ComparisonRow) -> ComparisonKey:
        """Take a baseline or the default as the reference, else `strategy_a`."""
        key = row.site, row.structure, row.strategy_a, row.strategy_b
        default = self._result_index.get_default_strategy(row.site)
        is_reference = row.strategy_b in (*self._result_index.baselines, default)
        return key if is_reference else _reverse_key(key)

    def _get_sign(self, key: ComparisonKey, comparison: ComparisonRow) -> int:
        """Return the factor from `mean_difference` to the gain, or 0 if it has no direction."""
        site, structure, *names = key
        means = (self.find_mean(site, structure, name) for name in names)
        sign = get_improvement_sign(self._metric, means)
        return sign if names[0] == comparison.strategy_a else -sign

    def _find_claims(self, key: ComparisonKey, comparison: ComparisonRow) -> GainClaims | None:
        """Find the claims of `key`. The reversed comparisons form a family of their own."""
        if key not in self._claims:
            samples = {}
            for member_key in self._keys_by_family[comparison.site, comparison.family]:
                member = self._comparisons[member_key]
                oriented_key = member_key if key in self._comparisons else _reverse_key(member_key)
                sign = self._get_sign(oriented_key, member) or 1
                self._claims[oriented_key] = None
                if sample := GainSample.from_comparison(member, sign):
                    samples[oriented_key] = sample
            margin, max_loss = self._result_index.margin, self._result_index.max_difference
            claims = evaluate_family(list(samples.values()), margin, max_loss)
            self._claims.update(zip(samples, claims, strict=True))
        return self._claims[key]

    def _build_row(self, key: ComparisonKey, comparison: ComparisonRow) -> VerdictRow:
        site, structure, strategy, reference = key
        sign, difference = self._get_sign(key, comparison), comparison.mean_difference
        row = VerdictRow(
            site,
            structure,
            comparison.metric,
            strategy,
            reference,
            n_patients=comparison.n_patients,
            gain=sign * difference + 0.0 if sign and difference is not None else None,
            p_t_holm=comparison.p_t_holm,
            margin=self._result_index.margin,
            family=comparison.family,
            unit=comparison.unit,
            suppressed=comparison.suppressed,
            data=comparison.data,
            below_minimum=self.is_below_minimum(site, structure, strategy),
        )
        if not (claims := self._find_claims(key, comparison)):
            return row
        if sign:
            row = _with_directional_claims(row, claims, comparison, sign)
            row = _clip_intervals(row, self._result_index.max_difference)
        if row.below_minimum and self.is_below_minimum(site, structure, reference):
            return _mark_unusable(row)
        if claims.is_equivalent:
            row = row._replace(verdict=Verdict.EQUIVALENT, non_inferior=True)
        if claims.is_typically_similar:
            row = row._replace(model_finding=ModelFinding.SIMILAR, typically_non_inferior=True)
        if row.below_minimum:  # an unusable model substitutes for no other
            row = row._replace(non_inferior=False, typically_non_inferior=False)
        return self._with_required_patients(row, claims.sample, comparison.family_size)

    def _with_required_patients(
        self, row: VerdictRow, sample: GainSample, family_size: int
    ) -> VerdictRow:
        if row.gain is None:
            return row
        if row.verdict == Verdict.UNKNOWN:
            max_loss = self._result_index.max_difference
            count = estimate_patients_for_verdict(sample, family_size, row.margin, max_loss)
            row = row._replace(patients_needed=count)
        if row.model_finding == ModelFinding.INCONCLUSIVE:
            count = estimate_patients_for_finding(sample, family_size, row.margin)
            row = row._replace(model_patients_needed=count)
        return row


def _reverse_key(key: ComparisonKey) -> ComparisonKey:
    site, structure, strategy, reference = key
    return site, structure, reference, strategy


def _with_directional_claims(
    row: VerdictRow, claims: GainClaims, comparison: ComparisonRow, sign: int
) -> VerdictRow:
    sample, (low, high) = claims.sample, claims.interval
    model_low, model_high = sorted(
        sign * (bound or 0) + 0.0 for bound in (comparison.ci_low_holm, comparison.ci_high_holm)
    )
    verdict, direction, finding = Verdict.UNKNOWN, "", ModelFinding.INCONCLUSIVE
    if claims.p_value < ALPHA:
        direction = "ahead" if sample.mean > 0 else "behind"
        if abs(sample.mean) >= row.margin:
            verdict = Verdict.BETTER if sample.mean > 0 else Verdict.WORSE
    if model_low > 0:
        is_superior = claims.model_superiority_p_value < ALPHA
        finding = ModelFinding.SUPERIOR if is_superior else ModelFinding.AHEAD
    elif model_high < 0:
        finding = ModelFinding.BEHIND
    row = row._replace(
        verdict=verdict,
        direction=direction,
        better_by_margin=claims.is_better_by_margin,
        non_inferior=claims.is_non_inferior,
        p_folds_holm=claims.p_value,
        model_finding=finding,
        p_model_superior=claims.model_superiority_p_value,
        typically_non_inferior=claims.is_typically_non_inferior,
        failure_rate_high=bound_failure_rate(
            sample.mean - sample.rounding_error,
            sample.sd,
            sample.patient_count,
            failure_loss=FAILURE_MARGINS * row.margin,
        )
        if row.margin
        else None,
    )
    if low == high == 0:  # no patient differs, and an interval of no width would claim certainty
        return row
    return row._replace(
        gain_low=low, gain_high=high, model_gain_low=model_low, model_gain_high=model_high
    )


def _clip_intervals(row: VerdictRow, limit: float | None) -> VerdictRow:
    """Clip the intervals to the possible differences, which few folds or seeds can exceed."""
    if limit is None or row.gain is None or abs(row.gain) > limit:
        return row
    gain_low, gain_high, model_low, model_high = (
        None if bound is None else min(max(bound, -limit), limit)
        for bound in (row.gain_low, row.gain_high, row.model_gain_low, row.model_gain_high)
    )
    return row._replace(
        gain_low=gain_low, gain_high=gain_high, model_gain_low=model_low, model_gain_high=model_high
    )


def _mark_unusable(row: VerdictRow) -> VerdictRow:
    """Keep only the differences that `row` shows: two failed models are not interchangeable."""
    is_inconclusive = row.model_finding == ModelFinding.INCONCLUSIVE
    return row._replace(
        verdict=Verdict.UNUSABLE if row.verdict == Verdict.UNKNOWN else row.verdict,
        model_finding=ModelFinding.UNUSABLE if is_inconclusive else row.model_finding,
        non_inferior=False,
        typically_non_inferior=False,
        failure_rate_high=None,
    )
