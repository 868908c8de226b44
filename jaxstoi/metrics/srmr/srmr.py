"""SRMR (Falk, Zheng and Chan 2010) and SRMR-norm (Santos, Senoussaoui and Falk 2014)."""

import functools
from typing import Any

import jax.numpy as jnp
from numpy.typing import ArrayLike

from jaxstoi.dsp.numerics import normalize_peak
from jaxstoi.dsp.resample import resample_padded
from jaxstoi.dsp.segments import compute_min_sample_count
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.measure import Clip, Measure, Request, Result, Setup, compute_failure_flags
from jaxstoi.metrics.srmr.activity import remove_pauses
from jaxstoi.metrics.srmr.host import score_clips
from jaxstoi.metrics.srmr.modulation_energy import compute_frame_energies, count_frames
from jaxstoi.metrics.srmr.ratio import MAX_MODULATION_HZ, compute_energy_ratios, select_working_rate


def _score_clip(names: tuple[str, ...], clip: Clip, params: None, sample_rate: int) -> Result:
    """Return the variants `names` of SRMR for the padded `clip` at `sample_rate`."""
    working_rate = select_working_rate(sample_rate)
    signal, _ = resample_padded(clip.signals["degraded"], clip.length, sample_rate, working_rate)
    signal, peak = normalize_peak(signal)
    speech, length = remove_pauses(signal, jnp.ones_like(peak), working_rate)
    # 23 gammatone filters, their Hilbert envelopes, 8 modulation filters, and frames of 256 ms.
    max_frequencies = tuple(MAX_MODULATION_HZ[name] for name in names)
    energies = compute_frame_energies(speech, length, max_frequencies, working_rate)
    is_valid = jnp.arange(energies.shape[1], dtype=jnp.int32) < count_frames(length, working_rate)
    ratios = compute_energy_ratios(names, energies, is_valid, working_rate)
    failure_flags = compute_failure_flags(
        peak, peak, length >= compute_min_sample_count(working_rate)
    )
    return Result(ratios, dict.fromkeys(names, failure_flags), {})


@functools.cache
def _get_measure(names: tuple[str, ...]) -> Measure:
    """Return the cached measure whose columns are the variants `names`."""
    return Measure(
        dict.fromkeys(names, "degraded"),
        functools.partial(_score_clip, names),
        roles=("degraded",),
        min_sample_count=compute_min_sample_count,
        too_short_message="has too little left once SRMR has cut its pauses: a score needs 0.41 s",
        best_score=0.0,
        chunk_seconds=16.5,
        has_item_gradients=True,
        score_blockwise=functools.partial(score_clips, names),
        is_always_blockwise=True,
    )


def configure(request: Request) -> Setup:
    """Return the setup for the variants that `request` names."""
    return Setup(_get_measure(tuple(sorted(request.metrics))))


def srmr(
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    normalized: bool = False,
) -> Any:
    """Return the speech-to-reverberation modulation energy ratio, matching its authors' toolbox.

    It needs no reference, and has no upper bound. Reverberation and noise lower it.

    Args:
        degraded: Speech of shape (..., time).
        sample_rate: In Hz. Static under `jit`. Rates other than 8 kHz are resampled to 16 kHz.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        normalized: Compute SRMR-norm, which depends less on the talker's pitch.

    Returns:
        One score for each item. It is NaN for an item that has less than 0.41 s left once its
        pauses are removed, or that holds NaN or infinity.

    Raises:
        ValueError: If `sample_rate` or `lengths` is invalid, or the time axis is under 0.41 s.

    Example:
        >>> import numpy as np
        >>> noise = np.random.default_rng(0).normal(size=32000)
        >>> pulsing = noise * (1 + np.sin(2 * np.pi * 4 * np.arange(32000) / 16000))
        >>> bool(srmr(pulsing, 16000) > 5 * srmr(noise, 16000))
        True
    """
    name = "srmr_norm" if normalized else "srmr"
    result = score_arrays(_get_measure((name,)), {"degraded": degraded}, sample_rate, lengths)
    return result.values[name]
