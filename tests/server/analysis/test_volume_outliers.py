import pytest

from fedrt.server.analysis.volume_outliers import find_volume_outliers
from tests.server.studies import make_synthetic_study


@pytest.mark.parametrize(
    ("sites", "outlier_site", "expected_sites"),
    [("abcd", "b", "b"), ("abc", "b", "b"), ("ab", "b", "ab"), ("abcd", None, "")],
)
def test_site_with_larger_contours_is_flagged(sites, outlier_site, expected_sites):
    outliers = find_volume_outliers(
        make_synthetic_study(
            dict.fromkeys(sites, 15), outlier_site=outlier_site, strategies=["multi-site"]
        )[0]
    )
    assert list(outliers) == [(site, "Rectum") for site in expected_sites]
    if outlier_site:
        assert outliers["b", "Rectum"].relative_deviation == pytest.approx(0.5, abs=0.15)


def test_site_with_suppressed_volumes_is_not_flagged():
    assert not find_volume_outliers(
        make_synthetic_study({"a": 15, "b": 4, "c": 15}, outlier_site="b")[0]
    )
