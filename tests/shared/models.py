"""A minimal `TrainedModel` for serialization tests. Its weights fit no network."""

import numpy as np

from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import Study
from fedrt.shared.model.file import ModelProvenance, TrainedModel


def make_trained_model(fold=1):
    plan = Plan(
        spacing_mm=(3, 2, 2),
        patch=(8, 8, 8),
        windows_hu=((-200, 300),),
        network="bibnet",
        channels=(4, 8),
        strides=((2, 2, 2),),
        dropout=0,
    )
    provenance = ModelProvenance(
        version="0",
        run="r",
        study=Study(structures=["Rückenmark"]),
        plan=plan,
        arm=f"multi-site/fold-{fold}",
        strategy="multi-site",
        stage="",
        round=1,
        held_out_fold_by_site={"north": fold},
        scorers=("north",),
        phantoms=True,
    )
    values = np.random.default_rng(fold).normal(size=(4, 5)).astype(np.float32)
    weights = {"kernel": values.T, "bias": values[0, :4].copy(), "steps": np.array(7)}
    return TrainedModel(weights, provenance)
