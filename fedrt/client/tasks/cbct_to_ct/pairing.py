"""Pairs a CBCT with its planning CT from headers alone, so `fedrt check` can use it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import Case
from fedrt.shared.errors import FedrtError

InitialAlignment = Literal["REG object", "shared frame", "search"]


def find_planning_ct(case: Case, sibling_cases: Sequence[Case]) -> Case | None:
    """Find the patient's only CT, or the only CT with a known transform to this CBCT."""
    assert case.scan
    cts = [sibling for sibling in sibling_cases if sibling.modality == "CT"]
    linked_cts = [
        ct for ct in cts if ct.scan and case.scan.find_rigid_transform(ct.scan) is not None
    ]
    if len(candidates := linked_cts or cts) > 1:
        raise FedrtError(
            "Several CTs could be this CBCT's planning CT: "
            f"{', '.join(ct.label for ct in candidates):.500}.",
            code="ambiguous-planning-ct",
            hint="Keep one, or add the treatment's REG object or a deformed CT.",
        )
    return next(iter(candidates), None)


def classify_initial_alignment(matrix: NDArray[np.float64] | None) -> InitialAlignment:
    """Name the source of the initial alignment, given the headers' transform `matrix`."""
    if matrix is None:
        return "search"
    return "shared frame" if np.array_equal(matrix, np.eye(4)) else "REG object"
