"""The first pass over a long signal: its samples at 10 kHz, its peak and its frames' energies."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import jax
import numpy as np
from jax import Array, lax

from jaxstoi.dsp import frames
from jaxstoi.dsp.blocks import compute_in_blocks
from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.numerics import compute_peak, divide_by_peak
from jaxstoi.dsp.platforms import select_by_platform
from jaxstoi.dsp.resample import (
    compute_resampled_length,
    compute_traced_resampled_length,
    resample_window,
)
from jaxstoi.engine.audio import Audio, allocate_aligned, convert_to_float, split_into_windows
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.threads import thread_map
from jaxstoi.metrics.stoi import looped

_MIN_HOP_SECONDS = 16
_ENERGY_BLOCK = 160  # half-frames


@cached_jit("sample_rate", "dtype")
def _process_window(
    window: Array, length: Array, sample_rate: int, dtype: np.dtype
) -> tuple[Array, Array, tuple[Array, ...]]:
    """Return the half-frames of a hop, their peak, and their energies relative to its square.

    Only the outputs for the first `length` samples of the hop are valid.
    """
    _, hop, lead = looped.plan_block_group(sample_rate, _MIN_HOP_SECONDS * sample_rate)

    def read_samples(offset: Array, count: int) -> Array:
        return convert_to_float(lax.dynamic_slice(window, [offset + lead], [count]), dtype)

    def resample_in_blocks() -> tuple[Array, Array]:
        scratch = looped.create_scratch(sample_rate, hop, dtype)
        return looped.resample_blocks(read_samples, length, sample_rate, scratch)

    def resample_at_once() -> tuple[Array, Array]:
        resampled = resample_window(convert_to_float(window, dtype), sample_rate)
        return resampled, compute_peak(resampled)

    resampled, max_magnitude = select_by_platform(cpu=resample_in_blocks, default=resample_at_once)
    halves = resampled.reshape(-1, HOP)

    def compute_energies(start: Array | int, count: int) -> tuple[Array, ...]:
        rows = lax.dynamic_slice_in_dim(halves, start, count)
        return frames.compute_half_energies(divide_by_peak(rows, max_magnitude))

    row_count = compute_traced_resampled_length(length, sample_rate) // HOP
    energies = select_by_platform(
        cpu=lambda: compute_in_blocks(compute_energies, len(halves), row_count, _ENERGY_BLOCK),
        default=lambda: compute_energies(0, len(halves)),
    )
    return halves, max_magnitude, energies


def _process_signal(audio: Audio, dtype: np.dtype) -> Iterator[Any]:
    """Yield `_process_window` of each hop of `audio`, which is decoded in order."""
    rate, input_dtype = audio.sample_rate, audio.dtype if audio.dtype == np.int16 else dtype
    size, hop, lead = looped.plan_block_group(rate, _MIN_HOP_SECONDS * rate)
    blocks = (
        b if b.dtype == input_dtype else convert_to_float(b, dtype) for b in audio.read_blocks()
    )
    windows = split_into_windows(itertools.chain([np.zeros(lead, input_dtype)], blocks), size, hop)

    def process_task(task: tuple[np.ndarray, int]) -> Any:
        length = np.int32(min(task[1], hop))
        return jax.tree.map(np.asarray, _process_window(task[0], length, rate, dtype))

    tasks = zip(windows, itertools.count(audio.size, -hop))
    return thread_map(process_task, (task for task in tasks if task[1] > 0), ordered=True)


class ResampledSignal:
    """A signal as rows of half-frames, in memory or in `file`.

    Attributes:
        size: Its number of samples at 10 kHz.
        peak: Its largest magnitude, which is infinite if a sample is not finite.
        energies: Each frame's, in float64. Those past the last whole frame are undefined.
    """

    def __init__(self, audio: Audio, dtype: np.dtype, file: IO[bytes] | None, span: int) -> None:
        """`span` is the number of rows that `view_rows` returns."""
        size = compute_resampled_length(audio.size, audio.sample_rate)
        row_count, max_row_count = 0, -(-size // HOP)
        self._file, self._span = file, span
        # Pages that are never written take no memory.
        self._rows = allocate_aligned((0 if file else max_row_count + span, HOP), dtype)
        self.peak, energy_parts = dtype.type(0), [np.zeros((2, 0))]
        for halves, max_magnitude, energies in _process_signal(audio, dtype):
            halves = halves[: max_row_count - row_count]
            if file:
                file.write(halves.data)
            else:
                self._rows[row_count : row_count + len(halves)] = halves
            row_count += len(halves)
            self.peak = max(self.peak, max_magnitude[()])
            scale = float(max_magnitude) if np.isfinite(max_magnitude) else 0.0
            energy_parts.append(np.array(energies, float) * scale**2)
        rising, falling = np.hstack(energy_parts)
        self.size, self.energies = min(size, row_count * HOP), rising[:-1] + falling[1:]

    def can_view(self, indices: np.ndarray) -> bool:
        """Return whether the ascending rows at `indices` are in one span in memory."""
        return not self._file and indices[-1] - indices[0] < self._span

    def view_rows(self, start: int) -> np.ndarray:
        """Return a span of rows in memory. Those past the end of the signal are undefined."""
        return self._rows[start : start + self._span]

    def copy_rows(self, indices: np.ndarray, row_count: int) -> np.ndarray:
        """Return `row_count` rows, which begin with those at the ascending `indices`."""
        rows = allocate_aligned((row_count, HOP), self._rows.dtype)
        breaks = [0, *(np.flatnonzero(np.diff(indices) > 1) + 1), len(indices)]
        for start, stop in itertools.pairwise(breaks):
            if self._file:
                self._file.seek(int(indices[start]) * rows[0].nbytes)
                self._file.readinto(rows[start:stop])  # type: ignore[attr-defined]
            else:
                rows[start:stop] = self._rows[indices[start] :][: stop - start]
        return rows
