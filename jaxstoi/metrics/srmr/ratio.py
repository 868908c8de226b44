"""SRMR's last steps, from frame energies to the ratio, on NumPy or JAX arrays."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxstoi.dsp import filterbanks

MAX_MODULATION_HZ = {"srmr": 128.0, "srmr_norm": 30.0}  # each variant's highest band centre
_SPEECH_BAND_COUNT = 4


def select_working_rate(sample_rate: int) -> int:
    """Return the rate at which to score audio of `sample_rate`. SRMR is defined at 8 and 16 kHz."""
    return 8000 if sample_rate == 8000 else 16_000


def _compute_ratio(
    name: str,
    energies: Float[Array | np.ndarray, "23 frames 8"],
    is_valid: Bool[Array | np.ndarray, " frames"],
    sample_rate: int,
) -> Any:
    """Return the score of the variant `name`, from the frames of `energies` where `is_valid`."""
    xp, mask = energies.__array_namespace__(), is_valid[None, :, None]
    if name == "srmr_norm":  # the energies are limited to a range of 30 dB
        peak = energies.mean(0).max(where=mask[0], initial=0)
        energies = energies.clip(peak / 1000, peak)
    total = energies.sum(1, where=mask)
    # The signal's bandwidth is that of the channel at which 90% of the energy is reached.
    cumulative_energy, band_energies = xp.cumsum(total.sum(1)), total.sum(0)
    channel = xp.argmax(cumulative_energy > 0.9 * cumulative_energy[-1])
    bandwidths = filterbanks.compute_bandwidths(sample_rate)[:, None]
    is_in_bandwidth = (
        filterbanks.compute_lower_cutoffs(MAX_MODULATION_HZ[name], sample_rate) <= bandwidths
    )
    high_bands = band_energies[_SPEECH_BAND_COUNT:]
    high_energy = high_bands.sum(where=xp.asarray(is_in_bandwidth)[channel, _SPEECH_BAND_COUNT:])
    return band_energies[:_SPEECH_BAND_COUNT].sum() / xp.where(high_energy > 0, high_energy, 1)


def compute_energy_ratios(
    names: tuple[str, ...],
    energies: Float[Array | np.ndarray, "23 frames bands"],
    is_valid: Bool[Array | np.ndarray, " frames"],
    sample_rate: int,
) -> dict[str, Any]:
    """Return for each variant in `names` the ratio of `energies` in bands 1 to 4 and 5 to K.

    Band K is the highest within the signal's bandwidth. Only frames where `is_valid` count.
    """
    parts = energies.__array_namespace__().split(energies, len(names), -1)
    return {
        name: _compute_ratio(name, part, is_valid, sample_rate)
        for name, part in zip(names, parts, strict=True)
    }
