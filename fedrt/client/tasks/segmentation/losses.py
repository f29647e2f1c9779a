"""Losses with one sigmoid for each structure, so that structures may overlap."""

from typing import Any

import torch

SMOOTHING = 1.0  # in voxels: a structure that is correctly absent from a batch has zero loss
SPATIAL_DIMS = (2, 3, 4)
MAX_ABS_LOGIT = 30.0  # beyond this, gradients are denormal numbers, which are slow

# Tversky's alpha and beta: the weights of false positives and false negatives.
TVERSKY_WEIGHTS = {"dice-ce": (0.5, 0.5), "jaccard": (1.0, 1.0), "tversky": (0.5, 2.0)}


def compute_segmentation_loss(
    loss_name: str,
    logits: torch.Tensor,
    labels: torch.Tensor,
    is_annotated: torch.Tensor,
    is_unknown: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute the scalar loss, averaged over the structures annotated in the batch.

    Overlaps are summed over the batch before the ratio (batch Dice), so the loss does not decompose
    by sample. Structures with `is_annotated` 0 receive no gradient, nor do the voxels in
    `is_unknown`, whose labels must be 0.
    """
    voxel_counts = is_annotated.sum(0).long() * labels[0, 0].numel()
    if is_unknown is not None:
        # A constant, certain prediction of background adds nothing to any of the sums.
        logits = torch.where(is_unknown, -MAX_ABS_LOGIT, logits)
        voxel_counts -= is_unknown.sum((0, *SPATIAL_DIMS))
    intersection, predicted, entropy = (
        _FusedLossSums.apply(logits.float(), labels) * is_annotated
    ).sum(1)
    false_positives, false_negatives = (
        predicted - intersection,
        (labels.sum(SPATIAL_DIMS) * is_annotated).sum(0) - intersection,
    )
    alpha, beta = TVERSKY_WEIGHTS[loss_name]
    errors = alpha * false_positives + beta * false_negatives
    loss = errors / (intersection + errors + SMOOTHING)
    has_voxels = voxel_counts > 0
    if loss_name == "dice-ce":
        loss = loss + entropy * has_voxels / voxel_counts.clamp(min=1)
    return loss.sum() / has_voxels.sum().clamp(min=1)


class _FusedLossSums(torch.autograd.Function):
    """Computes the intersection, predicted volume and cross-entropy by sample and structure.

    It works in place, where autograd would allocate a dozen batch-sized tensors.
    """

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        buffer = logits.clamp(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
        probability = buffer.sigmoid()
        context.save_for_backward(probability, labels)
        entropy = buffer.addcmul_(buffer, labels, value=-1).sum(SPATIAL_DIMS)  # (1 - y) z - log p
        entropy -= torch.log(probability, out=buffer).sum(SPATIAL_DIMS)
        # Use the minimum, not the product, so that a soft label is its own optimal prediction.
        intersection = torch.minimum(probability, labels, out=buffer).sum(SPATIAL_DIMS)
        return torch.stack([intersection, probability.sum(SPATIAL_DIMS), entropy])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        probability, labels = context.saved_tensors
        intersection_grad, predicted_grad, entropy_grad = gradients[0][..., None, None, None]
        buffer = (labels - probability).ceil_()  # 1 where the probability is the smaller
        buffer.mul_(intersection_grad).add_(predicted_grad)
        buffer.mul_(probability).addcmul_(buffer, probability, value=-1)  # sigmoid derivative
        return buffer.addcmul_(probability, entropy_grad).addcmul_(
            labels, entropy_grad, value=-1
        ), None
