from dataclasses import replace

import pytest

from fedrt.shared.config.study import Study
from fedrt.shared.model.card import MODEL_CARD_FILE, write_model_cards
from tests.shared.models import make_trained_model


def render_card(
    run_directory, *, network="bibnet", strategy="multi-site", is_simulated=False, study=None
):
    model = make_trained_model()
    plan = model.provenance.plan.model_copy(update={"network": network})
    provenance = model.provenance.model_copy(
        update={"plan": plan, "strategy": strategy, "study": study or model.provenance.study}
    )
    replace(model, provenance=provenance).save(run_directory)
    write_model_cards(run_directory, {}, has_simulated_cbct=is_simulated)
    return (run_directory / "models/multi-site" / MODEL_CARD_FILE).read_text()


@pytest.mark.parametrize("is_simulated", [True, False])
def test_card_states_whether_cbct_was_simulated(tmp_path, is_simulated):
    assert (
        "CBCT was simulated" in render_card(tmp_path, is_simulated=is_simulated)
    ) == is_simulated


def test_card_lists_partial_length_structures(tmp_path):
    assert "Partial-length" not in render_card(tmp_path)
    study = Study(structures=["Heart", "Rectum"], partial_length_structures=["Rectum"])
    assert "**Partial-length structures:** Rectum. " in render_card(tmp_path, study=study)


@pytest.mark.parametrize(
    ("options", "origin"),
    [
        ({}, "random"),
        ({"network": "mine"}, "those of the custom network's factory"),
        ({"strategy": "fine-tune@10"}, "the multi-site model"),
    ],
)
def test_card_states_the_origin_of_the_initial_weights(tmp_path, options, origin):
    assert f"**Initial weights:** {origin}" in render_card(tmp_path, **options)
