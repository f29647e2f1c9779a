"""Model cards: the intended use, training setup and held-out scores of each ensemble."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedrt.shared.config.plan import Plan
from fedrt.shared.config.registry import TRAITS_BY_STRATEGY
from fedrt.shared.filesystem import write_atomically
from fedrt.shared.model.file import (
    MODEL_FILE_SUFFIX,
    ModelProvenance,
    list_model_files,
    read_tensor_file_header,
)
from fedrt.shared.schema.summaries import SiteSummary

MODEL_CARD_FILE = "model-card.md"


def write_model_cards(
    run_directory: Path, summaries_by_site: Mapping[str, SiteSummary], *, has_simulated_cbct: bool
) -> None:
    """Write a card for each ensemble under `run_directory`/models, using released values only."""
    provenances_by_directory: dict[Path, list[ModelProvenance]] = {}
    for path in list_model_files(run_directory / "models"):
        provenances_by_directory.setdefault(path.parent, []).append(
            read_tensor_file_header(path, ModelProvenance)
        )
    for model_directory, provenances in provenances_by_directory.items():
        write_atomically(
            model_directory / MODEL_CARD_FILE,
            "\n".join(_iter_card_lines(provenances, summaries_by_site, has_simulated_cbct)) + "\n",
        )


def _iter_card_lines(
    provenances: Sequence[ModelProvenance],
    summaries_by_site: Mapping[str, SiteSummary],
    has_simulated_cbct: bool,
) -> Iterator[str]:
    provenance = provenances[0]
    study, plan, training = provenance.study, provenance.plan, provenance.study.training
    yield f"# Model card: {_escape_markdown(provenance.ensemble_name)}\n"
    if provenance.phantoms:
        yield "**Trained and scored on phantoms. Do not use it on patients.**\n"
    if has_simulated_cbct:
        yield "**Some or all of the study's CBCT was simulated from CT, not acquired.**\n"
    yield "For research only; not a medical device. A qualified person must review every output."
    yield "The scores apply to the sites and scanners below. Elsewhere, run `fedrt evaluate` first."
    yield "Weights can leak information about the training patients.\n"
    typical = plan.typical
    # A site that left the run may have trained only some of the folds.
    training_sites = {site: None for member in provenances for site in member.held_out_fold_by_site}
    fields = {
        "Task": study.task,
        "Structures": ", ".join(study.structures),
        "Partial-length structures": _describe_partial_length(study.partial_length_structures),
        "Training sites": ", ".join(training_sites),
        "Modality": typical and " and ".join(typical.modalities),
        "Typical spacing": typical and f"{_format_xyz(typical.spacing_mm)} mm",
        "Network": _format_network(plan),
        "Input grid": f"{_format_xyz(plan.spacing_mm)} mm",
        "Patch size": f"{_format_xyz(plan.patch)} voxels",
        "Study": f"{study.recipe} recipe, {study.folds} folds, seed {study.seed}",
        "Schedule": f"{training.rounds} rounds of {training.local_steps} steps",
        "Initial weights": _describe_initial_weights(provenance),
        "Created by": f"fedrt {provenance.version}, in run {provenance.run}",
    }
    yield from (
        f"- **{name}:** {_escape_markdown(value)}" for name, value in fields.items() if value
    )

    yield "\n## Files\n\n| File | Checkpoint round | Stage |\n| --- | --- | --- |"
    for member in provenances:
        name = member.arm.rpartition("/")[2] + MODEL_FILE_SUFFIX
        yield f"| {name} | {member.round} | {member.stage or 'main'} |"

    yield "\n## Scores on held-out patients\n"
    yield "Each patient was scored by the fold model that held them out, not by the ensemble.\n"
    yield "| Site | Structure | Metric | Patients | Mean | SD |\n" + "| --- " * 6 + "|"
    for site in (site for site in provenance.scorers if site in summaries_by_site):
        metric = summaries_by_site[site].metrics[0]
        for row in summaries_by_site[site].scores:
            if (row.strategy, row.metric) == (provenance.strategy, metric.name):
                moments = row.moments
                statistics = (
                    f"{moments.n_patients} | {moments.mean:.3f} | {moments.sd:.3f}"
                    if moments
                    else "| suppressed |"
                )
                title = f"{metric.title} {metric.unit}".strip()
                labels = " | ".join(map(_escape_markdown, (site, row.structure, title)))
                yield f"| {labels} | {statistics} |"


def _describe_partial_length(structures: Sequence[str]) -> str | None:
    if not structures:
        return None
    return (
        f"{', '.join(structures)}. Slices beyond each reference contour were unknown in training "
        "and scoring. The model also predicts on such slices, so review both ends of its contours"
    )


def _describe_initial_weights(provenance: ModelProvenance) -> str:
    # A factory may load a file, and fedrt cannot tell that from a seeded initialization.
    origin = (
        "those of the custom network's factory, which may be pretrained"
        if provenance.plan.has_custom_network
        else "random"
    )
    traits = TRAITS_BY_STRATEGY.get(provenance.strategy.partition("@")[0])
    if not (traits and traits.is_fine_tuned):
        return origin
    fine_tune = provenance.study.fine_tune
    return (
        f"the {fine_tune.start} model, fine-tuned for {fine_tune.step_share:.0%} of the schedule's "
        f"steps. That model's initial weights were {origin}"
    )


def _format_network(plan: Plan) -> str:
    if plan.has_custom_network:
        return (
            f"{plan.network}, a custom network. To use this model, install the version "
            "that trained it, and list it under [networks] in your site.toml"
        )
    return f"{plan.network}, with {', '.join(map(str, plan.channels))} channels"


def _format_xyz(values_zyx: Sequence[float]) -> str:
    return " x ".join(f"{value:g}" for value in reversed(values_zyx))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!])", r"\\\1", text)
