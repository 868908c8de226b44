"""Audio on the host, which may be too long to hold in memory. This module imports no JAX."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxstoi.engine.validation import validate_sample_rate
from jaxstoi.errors import AudioError, ErrorCode

BLOCK = 2**18  # samples
ALIGNMENT = 64  # on the CPU, XLA reads a host array in place if it starts at a multiple of this
PCM_TYPES = ("int8", "uint8", "int16", "int32")


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized array whose address is a multiple of `ALIGNMENT`."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:byte_count].view(dtype).reshape(shape)


def convert_to_float(samples: Any, dtype: DTypeLike) -> Any:
    """Return NumPy or JAX `samples` as `dtype`, with integer PCM scaled to +-1."""
    if samples.dtype.kind not in "iu":
        return samples.astype(dtype, copy=False)
    info = np.iinfo(samples.dtype)
    full_scale = (info.max - info.min + 1) / 2
    scaled = samples.astype(dtype) * (1 / full_scale)
    return scaled if info.min else scaled - 1


@dataclasses.dataclass(slots=True)
class Audio:
    """A span of one channel of a recording, which is in memory or still in its file."""

    # Samples of shape (time, channels), or a function that decodes a range of them in blocks.
    source: np.ndarray | Callable[[int, int], Iterator[np.ndarray]]
    sample_rate: int
    size: int
    channels: int
    dtype: np.dtype
    start: int = 0
    channel: int = 0
    decode_error: AudioError | None = None  # why `read_blocks` stopped early, if it did

    @classmethod
    def from_array(cls, samples: np.ndarray, sample_rate: int) -> "Audio":
        """Wrap `samples` of shape (time,) or (time, channels)."""
        source = samples[:, None] if samples.ndim == 1 else samples
        return cls(source, sample_rate, len(source), source.shape[1], samples.dtype)

    @classmethod
    def from_untrusted(cls, samples: Any, sample_rate: object) -> "Audio":
        """Validate a data set's `samples`. Of two axes, the shorter is the channels."""
        try:
            array, rate = np.asarray(samples), validate_sample_rate(sample_rate)
        except (TypeError, ValueError) as error:
            raise AudioError(ErrorCode.UNSUPPORTED, f"is refused: {error}") from error
        if not (
            array.ndim in (1, 2) and (array.dtype.kind == "f" or array.dtype.name in PCM_TYPES)
        ):
            detail = f"is not audio: it has shape {array.shape} and type {array.dtype}"
            raise AudioError(ErrorCode.UNSUPPORTED, detail)
        if not array.size:
            raise AudioError(ErrorCode.EMPTY, "is empty: it holds no samples")
        return cls.from_array(array.T if array.shape[0] < array.shape[-1] else array, rate)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields as arguments, which is faster than the default for slots."""
        return Audio, _get_fields(self)

    @property
    def seconds(self) -> float:
        return self.size / self.sample_rate

    def cut(self, start: int, stop: int, channel: int | None = None) -> "Audio":
        """Return the part from `start` to `stop` that exists. Mono audio ignores `channel`."""
        size = self.size
        if start or stop < size:
            start = min(max(start, 0), size)
            size = max(min(stop, size) - start, 0)
        channel = self.channel if channel is None or self.channels == 1 else channel
        first = self.start + start
        return Audio(self.source, self.sample_rate, size, self.channels, self.dtype, first, channel)

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Yield the samples in consecutive 1-D blocks of at most `BLOCK`."""
        stop = self.start + self.size
        if isinstance(self.source, np.ndarray):
            for first in range(self.start, stop, BLOCK):
                yield self.source[first : min(first + BLOCK, stop), self.channel]
            return
        # This runs in a chunk among other files' work, so a failure is recorded and not raised.
        try:
            for block in self.source(self.start, stop):
                yield block[:, self.channel]
        except AudioError as error:
            self.decode_error = AudioError(error.code, error.detail)

    def load_if_short(self, max_sample_count: int = 4 * BLOCK) -> "Audio":
        """Return it decoded, if it has at most `max_sample_count` samples. Raises `AudioError`."""
        if (
            isinstance(self.source, np.ndarray)
            or not 0 < self.size * self.channels <= max_sample_count
        ):
            return self
        samples = np.concatenate(list(self.source(self.start, self.start + self.size)))
        return dataclasses.replace(self, source=samples, start=0)

    def copy_into(self, destination: np.ndarray, start: int = 0) -> None:
        """Write the samples to `destination` from `start`, as floats if the dtypes differ."""
        needs_no_scaling = self.dtype == destination.dtype or self.dtype.kind == "f"
        if needs_no_scaling and isinstance(self.source, np.ndarray):
            samples = self.source[self.start : self.start + self.size, self.channel]
            destination[start : start + self.size] = samples
            return
        for block in self.read_blocks():
            stop = start + block.size
            destination[start:stop] = (
                block if needs_no_scaling else convert_to_float(block, destination.dtype)
            )
            start = stop


_get_fields = operator.attrgetter(*Audio.__slots__)


@dataclasses.dataclass(frozen=True)
class Batch(Sequence[Audio]):
    """The items of one array, as a sequence that creates each `Audio` on demand."""

    samples: np.ndarray  # of shape (..., time), with at least one leading axis
    lengths: np.ndarray  # of each item, in one axis
    sample_rate: int

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int | slice) -> Any:
        """Return an item. A slice gives a `Batch`, and requires a single leading axis."""
        if isinstance(index, slice):
            return Batch(self.samples[index], self.lengths[index], self.sample_rate)
        shape = self.samples.shape[:-1]
        position = np.unravel_index(index, shape) if len(shape) > 1 else index
        return Audio.from_array(self.samples[position][: self.lengths[index]], self.sample_rate)


def select_signals(signals: Sequence[Any], indices: np.ndarray) -> Sequence[Any]:
    """Return `signals` at the ascending `indices`, as a slice if those are consecutive."""
    if len(indices) and indices[-1] - indices[0] + 1 == len(indices):
        return signals[indices[0] : indices[-1] + 1]
    return [signals[index] for index in indices.tolist()]


def get_sizes_and_rates(signals: Sequence[Audio]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample count and the sample rate of each of `signals`."""
    if isinstance(signals, Batch):
        return signals.lengths, np.full(len(signals), signals.sample_rate)
    return np.array([s.size for s in signals], int), np.array([s.sample_rate for s in signals], int)


def split_into_windows(blocks: Iterable[np.ndarray], size: int, hop: int) -> Iterator[np.ndarray]:
    """Yield zero-padded windows of `size` of a stream, from each multiple of `hop` in it."""
    window, count = np.zeros(0), 0

    def advance_window() -> np.ndarray:
        following = allocate_aligned((size,), window.dtype)
        following[: size - hop] = window[hop:]
        return following

    for block in blocks:
        window = window if window.size else allocate_aligned((size,), block.dtype)
        while block.size:
            part, block = block[: size - count], block[size - count :]
            window[count : count + part.size] = part
            if (count := count + part.size) == size:
                complete, window, count = window, advance_window(), size - hop
                yield complete
    while count > 0:
        window[count:] = 0
        complete, window, count = window, advance_window(), count - hop
        yield complete
