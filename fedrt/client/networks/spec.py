"""The type of a custom network's factory, and of its argument."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from torch import nn

    from fedrt.shared.config.plan import Plan


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """The network that a study requires. Triples are z, y, x, as in the tensors.

    A network may ignore `channels`, `strides` and `dropout`.
    """

    in_channels: int  # one for each HU window
    out_channels: int  # one logit for each structure
    patch: tuple[int, int, int]  # the shape of every input
    channels: tuple[int, ...]  # feature channels at each resolution level
    strides: tuple[tuple[int, int, int], ...]  # from each level of `channels` to the next
    dropout: float

    @classmethod
    def from_plan(cls, plan: Plan, structure_count: int) -> Self:
        return cls(
            in_channels=len(plan.windows_hu),
            out_channels=structure_count,
            patch=plan.patch,
            channels=plan.channels,
            strides=plan.strides,
            dropout=plan.dropout,
        )


NetworkFactory = Callable[[NetworkSpec], "nn.Module"]
