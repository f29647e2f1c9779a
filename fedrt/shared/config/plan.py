"""The training plan that all sites follow, and the summaries from which it is derived.

Triples are in array order: z, y, x.
"""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedrt.shared.config.study import (
    BUILT_IN_NETWORKS,
    ChannelCounts,
    DropoutRate,
    NetworkName,
    PatchSideLength,
    SpacingMm,
)
from fedrt.shared.records import Record

ExtentMm = Annotated[float, Field(gt=0, le=10_000)]
Stride = tuple[Literal[1, 2], Literal[1, 2], Literal[1, 2]]
HuWindow = tuple[float, float]

# Soft tissue, and air to bone. They are fixed, so no patient's values shape the plan.
WINDOWS_HU = ((-160.0, 240.0), (-1000.0, 1500.0))
SIGNATURE_RESPONSE_LENGTH = 16
SIGNATURE_RESPONSE_TOLERANCE = 1e-3  # far above variation across processors and torch versions


class GeometrySummary(Record):
    """A site's typical scan: rounded medians, from headers alone."""

    spacing_mm: tuple[SpacingMm, SpacingMm, SpacingMm]
    extent_mm: tuple[ExtentMm, ExtentMm, ExtentMm]
    modalities: tuple[Literal["CT", "CBCT"], ...] = Field(default=("CT",), max_length=2)


class HardwareSummary(Record):
    kind: Literal["cpu", "cuda"]
    memory_gb: int = Field(default=0, ge=0, le=4096)  # of the GPU


class NetworkSignature(Record):
    """Identifies a custom network by its response to fixed noise. It depends on no scan."""

    layout: str = Field(pattern=r"^[0-9a-f]{16}$")  # a digest of its tensors' names and shapes
    # A unit vector derived from the network's output.
    response: tuple[float, ...] = Field(
        min_length=SIGNATURE_RESPONSE_LENGTH, max_length=SIGNATURE_RESPONSE_LENGTH
    )

    def is_close_to(self, other: NetworkSignature) -> bool:
        distance = math.dist(self.response, other.response)
        return self.layout == other.layout and distance < SIGNATURE_RESPONSE_TOLERANCE


class Plan(Record):
    spacing_mm: tuple[SpacingMm, SpacingMm, SpacingMm]
    patch: tuple[PatchSideLength, PatchSideLength, PatchSideLength]
    windows_hu: tuple[HuWindow, ...] = Field(min_length=1, max_length=4)  # one input channel each
    network: NetworkName
    channels: ChannelCounts  # per resolution level
    strides: tuple[Stride, ...]  # from each level to the next
    dropout: DropoutRate
    typical: GeometrySummary | None = None  # over all sites: `predict` warns of atypical scans
    signature: NetworkSignature | None = None  # of a custom network

    @property
    def has_custom_network(self) -> bool:
        return self.network not in BUILT_IN_NETWORKS

    @property
    def total_stride(self) -> tuple[int, ...]:
        return tuple(math.prod(axis) for axis in zip(*self.strides, strict=True))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(self.strides) != len(self.channels) - 1:
            raise ValueError("`strides` must have one entry fewer than `channels`")
        if any(side % stride for side, stride in zip(self.patch, self.total_stride, strict=True)):
            raise ValueError(f"`patch` {self.patch} must be divisible by {self.total_stride}")
        if any(low >= high for low, high in self.windows_hu):
            raise ValueError("each of `windows_hu` must have its lower bound first")
        return self
