"""The second of a recording that lowers its predicted STOI the most."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.resample import RATE
from jaxstoi.engine.typing import NumpyOrJaxArray
from jaxstoi.metrics.stoi.predictor_network import STEP_FRAMES

_SPAN_STEPS = 20  # 1.02 s of kept frames
_STEP_SECONDS = STEP_FRAMES * HOP / RATE


def find_worst_stretch(
    rows: NumpyOrJaxArray | Sequence[np.ndarray | None], seconds: NumpyOrJaxArray
) -> Any:
    """Return the worst span's STOI, start and end, from one item's map `rows` at `seconds`.

    Steps are weighted by their speech, so a noisy pause does not count as degraded speech. An item
    that is shorter than a span is returned whole.
    """
    xp, size = seconds.__array_namespace__(), len(seconds)
    is_valid = xp.isfinite(seconds)
    local_stoi, speech = (xp.where(is_valid, rows[n], 0) for n in (0, 2))

    def sum_over_spans(values: NumpyOrJaxArray) -> Any:
        padded = xp.pad(values, (0, _SPAN_STEPS - 1))
        return sum((padded[n : n + size] for n in range(1, _SPAN_STEPS)), values)

    sums, weights = sum_over_spans(local_stoi * speech), sum_over_spans(speech)
    overall = (local_stoi * speech).sum() / xp.maximum(speech.sum(), np.finfo(speech.dtype).tiny)
    last_index = is_valid.sum(dtype=np.int32) - 1
    is_complete = xp.arange(size, dtype=np.int32) <= xp.maximum(last_index - _SPAN_STEPS + 1, 0)
    start_index = xp.where(is_complete, overall * weights - sums, -np.inf).argmax().astype(np.int32)
    start, end = (
        seconds[start_index],
        seconds[xp.minimum(start_index + _SPAN_STEPS - 1, last_index)],
    )
    mean = sums[start_index] / xp.where(weights[start_index] > 0, weights[start_index], 1)
    return xp.stack([mean, start - _STEP_SECONDS / 2, end + _STEP_SECONDS / 2])
