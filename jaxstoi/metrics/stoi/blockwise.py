"""Scoring a recording of any length block by block, in bounded memory and with unchanged scores.

Which frames are silent depends on all the others, so there are two passes. The first resamples
and stores each signal, and computes its frames' energies; the second scores the kept frames.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import jax
import numpy as np

from jaxstoi.dsp import frames
from jaxstoi.dsp.resample import RATE
from jaxstoi.dsp.segments import SEGMENT_FRAMES
from jaxstoi.engine import devices
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.inputs import get_working_dtype
from jaxstoi.engine.measure import Role
from jaxstoi.engine.threads import thread_map
from jaxstoi.engine.typing import PyTree
from jaxstoi.io.atomic import annotate_temporary_disk_full_error
from jaxstoi.metrics.stoi.front_end import SEGMENT_CONTEXT, ActiveSpeechFrames, FrontEnd, MapShape
from jaxstoi.metrics.stoi.resampled_signal import ResampledSignal

_MAX_IN_MEMORY_BYTES = 2**26  # of a resampled signal (28 minutes); a longer one goes to a file

# Computes a block's result from its front end and `params`. It is hashable, and static under `jit`.
Kernel = Callable[[FrontEnd, Any], Any]


@cached_jit("kernel", "is_looped")
def _run_block(kernel: Kernel, is_looped: bool, block: Mapping[str, Any], params: PyTree) -> Any:
    speech = ActiveSpeechFrames(**block, is_looped=is_looped)
    return kernel(lambda activity_role, use_sustained_level=False: speech, params)


class BlockwiseRecording(contextlib.ExitStack):
    """A context manager for an item that is scored in blocks. Its signals may differ in rate."""

    def __init__(self, signals: Mapping[Role, Audio], block_frame_count: int) -> None:
        super().__init__()
        self.dtype = get_working_dtype(*(signal.dtype for signal in signals.values()))
        self._block_frame_count = block_frame_count

        def open_file(audio: Audio) -> IO[bytes] | None:
            is_small = audio.seconds * RATE * self.dtype.itemsize <= _MAX_IN_MEMORY_BYTES
            return None if is_small else stack.enter_context(tempfile.TemporaryFile())

        def resample_audio(task: tuple[Audio, IO[bytes] | None]) -> ResampledSignal:
            return ResampledSignal(task[0], self.dtype, task[1], 2 * block_frame_count)

        with contextlib.ExitStack() as stack:
            stack.enter_context(annotate_temporary_disk_full_error())  # closing a file flushes it
            tasks = [(audio, open_file(audio)) for audio in signals.values()]
            resampled = thread_map(resample_audio, tasks, ordered=True)
            self._signals = dict(zip(signals, resampled, strict=True))
            self.push(stack.pop_all())
        self.peaks = {role: signal.peak for role, signal in self._signals.items()}

    def _get_energies(self, activity_role: Role) -> np.ndarray:
        """Return the frame energies of `activity_role`, up to the end of the degraded signal.

        The result is empty if either signal is not finite.
        """
        signals = [self._signals[activity_role], self._signals["degraded"]]
        count = frames.count_frames(min(signal.size for signal in signals))
        is_finite = all(np.isfinite(signal.peak) for signal in signals)
        return signals[0].energies[: max(count, 0) if is_finite else 0]

    def find_active_frames(
        self, activity_role: Role, use_sustained_level: bool = False
    ) -> np.ndarray:
        """Return the indices of the frames in which `activity_role` is not silent."""
        energies = self._get_energies(activity_role)
        return np.flatnonzero(
            frames.is_speech(energies, use_sustained_level) if energies.size else []
        )

    def _read_frames(
        self, roles: set[Role], indices: np.ndarray
    ) -> tuple[dict[Role, np.ndarray], np.ndarray]:
        """Return half-frames that contain the frames at `indices`, and each frame's first row."""
        signals, rows = {r: self._signals[r] for r in roles}, np.union1d(indices, indices + 1)
        if all(signal.can_view(rows) for signal in signals.values()):
            return {r: s.view_rows(rows[0]) for r, s in signals.items()}, indices - rows[0]
        halves = {r: s.copy_rows(rows, 2 * self._block_frame_count) for r, s in signals.items()}
        return halves, np.searchsorted(rows, indices).astype(np.int32)

    def map_blocks(
        self,
        kernel: Kernel,
        kept_indices: np.ndarray,
        activity_role: Role,
        params: PyTree,
        context_frames: int = SEGMENT_CONTEXT,
        use_sustained_level: bool = False,
    ) -> Iterator[tuple[Callable[[MapShape], slice], Any]]:
        """Yield `(get_columns, result)` of `kernel` for each block of `kept_indices`.

        `get_columns(map_shape)` is the slice of the block's map that excludes its context.
        """
        if kept_indices.size <= SEGMENT_FRAMES:
            return
        roles: set[Role] = {activity_role, "degraded"}
        size, energies = self._block_frame_count, self._get_energies(activity_role)
        hop = size - 2 * context_frames
        level_index = (energies == frames.find_level_energy(energies, use_sustained_level)).argmax()
        level_frame = self._signals[activity_role].copy_rows(level_index + np.arange(2), 2)

        def read_blocks() -> Iterator[dict[str, Any]]:
            for start in range(0, kept_indices.size - 1, hop):
                preceding_count = max(start - context_frames, 0)
                indices = kept_indices[preceding_count : start + hop + context_frames].astype(
                    np.int32
                )
                halves, rows = self._read_frames(roles, indices)
                padding = np.zeros(size - indices.size, np.int32)
                yield {
                    "halves": halves,
                    "peaks": {role: self.peaks[role] for role in roles},
                    "kept_indices": np.concatenate([rows, padding]),
                    "frame_count": np.int32(indices.size),
                    "original_indices": np.concatenate([indices, padding]),
                    "level_frame": level_frame,
                    "preceding_count": np.int32(preceding_count),
                    "output_range": (
                        np.int32(start - preceding_count),
                        np.int32(start - preceding_count + hop),
                    ),
                }

        def score_block(block: dict[str, Any]) -> tuple[Callable[[MapShape], slice], Any]:
            (start, stop), count = block["output_range"], block["frame_count"]

            def get_columns(map_shape: MapShape) -> slice:
                return slice(
                    start // map_shape.stride,
                    min(stop // map_shape.stride, map_shape.count_columns(count)),
                )

            return get_columns, jax.device_get(
                _run_block(kernel, devices.is_on_cpu(), block, params)
            )

        yield from thread_map(score_block, read_blocks(), ordered=True)
