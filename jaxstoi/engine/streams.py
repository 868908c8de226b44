"""Host audio as a stream of resampled blocks."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.resample import RATE, compute_resampled_length, plan_windows, resample_window
from jaxstoi.engine.audio import Audio, convert_to_float, split_into_windows
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.inputs import get_working_dtype
from jaxstoi.engine.measure import Role

_SHORT_BLOCK_FRAMES, _MAX_CACHED_SECONDS = 160, 60

_resample = cached_jit("sample_rate", "target")(resample_window)


def resample_in_blocks(
    signal: Audio, dtype: np.dtype, block_frame_count: int, target: int = RATE
) -> Iterator[np.ndarray]:
    """Yield `signal` at the rate `target`, in blocks of about `block_frame_count` frames."""
    rate = signal.sample_rate
    blocks = (convert_to_float(block, dtype) for block in signal.read_blocks())
    if rate == target:
        yield from blocks
        return
    size, hop, lead = plan_windows(rate, block_frame_count * HOP * rate / RATE, target)
    remaining_count = compute_resampled_length(signal.size, rate, target)
    padded = itertools.chain([np.zeros(lead, dtype)], blocks)
    for window in split_into_windows(padded, size, hop):
        if remaining_count > 0:
            block = np.asarray(_resample(window, rate, target)).ravel()[:remaining_count]
            remaining_count -= block.size
            yield block


def resample_to_common_rate(
    signals: Mapping[Role, Audio], block_frame_count: int
) -> tuple[int, dict[Role, Iterator[np.ndarray]]]:
    """Return the lowest rate of `signals`, and each one's blocks at that rate."""
    rate = min(signal.sample_rate for signal in signals.values())
    dtype = get_working_dtype(*(signal.dtype for signal in signals.values()))
    return rate, {
        role: resample_in_blocks(s, dtype, block_frame_count, rate) for role, s in signals.items()
    }


def make_block_reader(
    signal: Audio, dtype: np.dtype, target: int
) -> Callable[[], Iterable[np.ndarray]]:
    """Return a function that gives the blocks of `signal` at `target`, cached if it is short."""
    read = functools.partial(resample_in_blocks, signal, dtype, _SHORT_BLOCK_FRAMES, target)
    return functools.cache(lambda: list(read())) if signal.seconds <= _MAX_CACHED_SECONDS else read
