import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.config.study import Study
from fedrt.shared.schema.messages import EnrolledSite
from tests.errors import raises_code

CPU, GPU = HardwareSummary(kind="cpu"), HardwareSummary(kind="cuda", memory_gb=24)
STUDY = Study(structures=["Heart"])


def make_enrollment(
    spacing_mm=(3, 1, 1), extent_mm=(480, 500, 500), hardware=GPU, patient_count=20
):
    geometry = GeometrySummary(spacing_mm=spacing_mm, extent_mm=extent_mm)
    return EnrolledSite(
        n_patients=patient_count, n_scans=patient_count, geometry=geometry, hardware=hardware
    )


def test_gpu_plan_keeps_median_spacing_and_defers_downsampling_of_thick_slices():
    plan = derive_plan(
        STUDY, [make_enrollment(), make_enrollment(), make_enrollment((5, 2, 2), patient_count=30)]
    )
    assert plan.spacing_mm == (3, 1, 1)
    assert plan.strides[0] == (1, 2, 2)


def test_weakest_device_determines_the_plan():
    mixed_plan = derive_plan(STUDY, [make_enrollment(), make_enrollment(hardware=CPU)])
    assert mixed_plan == derive_plan(STUDY, [make_enrollment(hardware=CPU)])
    assert (
        math.prod(mixed_plan.patch) < math.prod(derive_plan(STUDY, [make_enrollment()]).patch) / 10
    )
    assert min(np.multiply(mixed_plan.patch, mixed_plan.spacing_mm)) > 70


@given(
    st.tuples(*[st.floats(0.3, 8)] * 3),
    st.tuples(*[st.floats(20, 2000)] * 3),
    st.sampled_from([CPU, GPU]),
)
def test_plan_is_never_finer_than_the_scans(spacing_mm, extent_mm, hardware):
    plan = derive_plan(STUDY, [make_enrollment(spacing_mm, extent_mm, hardware)])
    assert (np.array(plan.spacing_mm) >= np.array(spacing_mm) - 0.005).all()
    assert math.prod(plan.patch) < 2 * (96 if hardware is GPU else 28) ** 3


def test_configured_patch_is_kept_or_rejected():
    paper_study = Study(structures=["Heart"], recipe="paper")
    assert derive_plan(paper_study, [make_enrollment()]).patch == (32, 192, 192)
    with raises_code("invalid-patch", match=r"\[48, 48, 48\]"):
        derive_plan(
            Study(structures=["Heart"], plan={"patch": (50, 48, 48)}),
            [make_enrollment(hardware=CPU)],
        )
