from fedrt.server.analysis.ranking import StrategyRanking
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.sample_size import analyze_sample_sizes
from fedrt.server.analysis.tables import build_score_rows
from tests.server.studies import make_synthetic_study


def analyze_synthetic_study(patient_counts, **settings):
    results, scores = make_synthetic_study(patient_counts, **settings)
    result_index = ResultIndex.from_results(results)
    ranking = StrategyRanking(
        result_index.metrics[0], result_index.strategies, build_score_rows(results), []
    )
    return analyze_sample_sizes(results, result_index, ranking), scores


def get_patient_counts(analysis):
    return {
        name: [point.patient_count for point in curve] for name, curve in analysis.curves.items()
    }


def test_curves_use_actual_training_patient_counts():
    experiments = {"sizes": [4, 16, 500], "size_strategies": ["multi-site", "single-site"]}
    analyses, _ = analyze_synthetic_study({"large": 60, "small": 12}, experiments=experiments)
    assert get_patient_counts(analyses["small"]) == {
        "multi-site": [8, 22, 36],
        "single-site": [4, 6],
    }
    assert get_patient_counts(analyses["large"])["single-site"] == [4, 16, 30]


def test_combined_counts_only_target_patients():
    settings = {"task": "cbct-to-ct", "sources": ["a"], "strategies": ["source", "combined"]}
    experiments = {"sizes": [5], "size_strategies": ["combined"]}
    analyses, _ = analyze_synthetic_study({"a": 80, "b": 20}, experiments=experiments, **settings)
    assert list(analyses) == ["b", "all"]
    assert get_patient_counts(analyses["b"]) == {"combined": [5, 10]}


def test_parity_point_is_first_size_within_margin():
    experiments = {"sizes": [5, 10, 40], "size_strategies": ["single-site"]}
    analyses, scores = analyze_synthetic_study({"large": 160, "small": 12}, experiments=experiments)
    mean_scores = {
        name: values.mean()
        for (name, *cell), values in scores["large"].items()
        if cell == ["all", "dice"]
    }
    assert (
        mean_scores["single-site@10"]
        < mean_scores["multi-site"] - 0.02
        < mean_scores["single-site@40"]
    )
    assert analyses["large"].parity_point.patient_count == 40
    assert analyses["small"].parity_point is None
