"""Mean structure volumes by site, and detection of outlier sites."""

from statistics import median
from typing import NamedTuple

from fedrt.server.analysis.statistics import (
    ALPHA,
    adjust_p_values_holm,
    compute_unpaired_t_test,
    pool_moments,
)
from fedrt.server.state.results import StudyResults
from fedrt.shared.schema.summaries import Moments

MIN_RELATIVE_DEVIATION = 0.2


class VolumeOutlier(NamedTuple):
    site: str
    structure: str
    relative_deviation: float  # of the mean volume from that of the median site


def get_site_volumes_cm3(results: StudyResults, structure: str) -> dict[str, Moments]:
    """Return the volume moments of `structure` for each site that released them."""
    return {
        site: volumes
        for site in results.manifest.sites
        if site in results.summaries
        and (volumes := results.summaries[site].volumes_cm3.get(structure))
    }


def find_volume_outliers(results: StudyResults) -> dict[tuple[str, str], VolumeOutlier]:
    """Find (site, structure) pairs whose mean volume is an outlier.

    An outlier deviates from the median site by `MIN_RELATIVE_DEVIATION` and differs significantly
    from the other sites' patients. The test alone would flag every site, because one outlier shifts
    the mean that the others are compared with.
    """
    candidates, p_values = [], []
    for structure in results.manifest.study.structures:
        volumes_by_site = get_site_volumes_cm3(results, structure)
        for site, site_volumes in volumes_by_site.items():
            other_volumes = [volumes for name, volumes in volumes_by_site.items() if name != site]
            if other_volumes and (
                estimate := compute_unpaired_t_test(site_volumes, pool_moments(other_volumes))
            ):
                median_cm3 = median(
                    volumes.mean
                    for volumes in (
                        volumes_by_site.values() if other_volumes[1:] else other_volumes
                    )
                )
                candidates.append(
                    VolumeOutlier(
                        site, structure, site_volumes.mean / median_cm3 - 1 if median_cm3 else 0
                    )
                )
                p_values.append(estimate.p_value)
    return {
        (outlier.site, outlier.structure): outlier
        for outlier, p_value in zip(candidates, adjust_p_values_holm(p_values), strict=True)
        if p_value is not None
        and p_value < ALPHA
        and abs(outlier.relative_deviation) >= MIN_RELATIVE_DEVIATION
    }
