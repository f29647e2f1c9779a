"""Network weights, their serialization, and the codecs for a site's model updates."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike, NDArray

from fedrt.shared.errors import FedrtError

Weights = dict[str, NDArray]

SCALE_SUFFIX = ":step"  # appended to a kernel's name: the key of its quantization step
MAX_QUANTIZED_VALUE = 127
MIN_DELTA_MAGNITUDE = np.float32(1e-30)  # avoids a zero step for an unchanged kernel
_FLOAT16_LOOKUP_TABLE = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def cast_kernels(weights: Weights, transfer_dtype: str) -> Weights:
    """Cast the kernels to `transfer_dtype`.

    Biases, normalization statistics and integer buffers stay exact: they are small, and may
    exceed the float16 range.
    """
    with np.errstate(over="ignore"):  # an overflow gives infinity, which the receiver rejects
        return {
            name: array.astype(transfer_dtype) if _is_kernel(array) else array
            for name, array in weights.items()
        }


def serialize_weights(weights: Weights) -> bytes:
    # safetensors writes an array's raw buffer, ignoring its strides.
    return safetensors.numpy.save(
        {name: np.asarray(array, order="C") for name, array in weights.items()}
    )


def deserialize_weights(serialized: bytes) -> Weights:
    try:
        return safetensors.numpy.load(serialized)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise FedrtError(
            "The weights are not valid safetensors data.", code="invalid-weights"
        ) from error


def make_placeholder(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
    """Return a zero-stride array with `shape` and `dtype`, which uses no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def find_weight_mismatch(weights: Weights, *, expected_weights: Weights) -> str | None:
    """Describe why `weights` cannot replace `expected_weights`, or return None if they can."""
    if weights.keys() != expected_weights.keys():
        return "different tensor names than the model"
    for name, expected in expected_weights.items():
        array = weights[name]
        if array.shape != expected.shape or array.dtype.kind != expected.dtype.kind:
            return f"the wrong shape or type in {name}"
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return f"NaN or infinity in {name}"
    return None


def _is_kernel(array: NDArray) -> bool:
    return array.dtype.kind == "f" and array.ndim > 1


class UpdateCodec(Protocol):
    """The wire format of one tensor of an update, given that tensor's global value."""

    def encode(self, tensor: NDArray) -> Weights:
        """At a site: return the update entries for the trained `tensor`."""

    def make_template(self) -> Weights:
        """Return placeholders with the names, shapes and dtypes that `encode` produces."""

    def decode(self, update: Weights, weight: int) -> NDArray:
        """At the coordinator: return a new array of the decoded values times `weight`."""

    def restore_tensor(self, mean: NDArray) -> NDArray:
        """Convert a mean of decoded values to a tensor of the global dtype. May modify `mean`.

        Raises:
            OverflowError: The result exceeds the range of that dtype.
        """


@dataclass(frozen=True)
class FullPrecisionCodec:
    """Sends a tensor unchanged: float32 kernels, biases, statistics and integer buffers."""

    name: str
    global_tensor: NDArray

    def encode(self, tensor: NDArray) -> Weights:
        return {self.name: tensor}

    def make_template(self) -> Weights:
        return {self.name: self.global_tensor}

    def decode(self, update: Weights, weight: int) -> NDArray:
        values = update[self.name]
        if self.global_tensor.dtype.kind != "f":
            # Sum integers as deltas, which float64 represents exactly even if the values are large.
            values = values.astype(np.int64) - self.global_tensor
        return np.multiply(values, weight, dtype=np.float64)

    def restore_tensor(self, mean: NDArray) -> NDArray:
        if self.global_tensor.dtype.kind != "f":
            mean = self.global_tensor + np.rint(mean).astype(np.int64)
        return np.asarray(mean, self.global_tensor.dtype)


@dataclass(frozen=True)
class Int8DeltaCodec:
    """Sends the change of a float16 kernel, quantized to int8 with one step size.

    A round changes a weight little, so the step is about as fine as float16's resolution.
    """

    name: str
    global_tensor: NDArray

    def encode(self, tensor: NDArray) -> Weights:
        delta = tensor - upcast_to_float32(self.global_tensor)
        step = max(delta.max(), -delta.min(), MIN_DELTA_MAGNITUDE) / MAX_QUANTIZED_VALUE
        delta /= step
        return {
            self.name: np.rint(delta, out=delta).astype(np.int8),
            self.name + SCALE_SUFFIX: np.asarray(step, np.float32),
        }

    def make_template(self) -> Weights:
        return {
            self.name: make_placeholder(self.global_tensor.shape, np.int8),
            self.name + SCALE_SUFFIX: make_placeholder((), np.float32),
        }

    def decode(self, update: Weights, weight: int) -> NDArray:
        scale = update[self.name + SCALE_SUFFIX] * weight
        return np.multiply(update[self.name], scale, dtype=np.float32)

    def restore_tensor(self, mean: NDArray) -> NDArray:
        mean += upcast_to_float32(self.global_tensor)
        if not max(mean.max(), -mean.min()) <= np.finfo(np.float16).max:
            raise OverflowError(f"The mean of {self.name} exceeds the float16 range.")
        return np.asarray(mean, np.float16)


def create_codecs(global_weights: Weights) -> dict[str, UpdateCodec]:
    """Select each tensor's codec by its global dtype, so that both sides select the same."""
    return {
        name: (Int8DeltaCodec if tensor.dtype == np.float16 else FullPrecisionCodec)(name, tensor)
        for name, tensor in global_weights.items()
    }


def encode_update(weights: Weights, global_weights: Weights) -> Weights:
    """Encode the `weights` that a site trained from `global_weights`."""
    codecs = create_codecs(global_weights)
    return {
        key: array
        for name, tensor in weights.items()
        for key, array in codecs[name].encode(tensor).items()
    }


def make_update_placeholder(global_weights: Weights) -> Weights:
    """Return the names, shapes and dtypes of an update to `global_weights`."""
    codecs = create_codecs(global_weights).values()
    return {key: array for codec in codecs for key, array in codec.make_template().items()}


def upcast_to_float32(array: NDArray) -> NDArray:
    """Convert float16 to float32 by table lookup, which is twice as fast as NumPy's cast."""
    is_half = array.dtype == np.float16
    return _FLOAT16_LOOKUP_TABLE.take(array.view(np.uint16), mode="wrap") if is_half else array
