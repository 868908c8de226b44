"""SRMR step by step with SciPy's recursive filters, in float64: the tests' oracle."""

import numpy as np
from scipy import signal as sig


def remove_pauses(signal: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return the samples of `signal` within 50 dB of its peak, and gaps of up to 50 ms."""
    active_indices = np.flatnonzero(signal**2 > 1e-5 * np.max(signal**2))
    runs = np.split(
        active_indices, np.flatnonzero(np.diff(active_indices) > 0.05 * sample_rate) + 1
    )
    if len(runs) == 2:  # the toolbox keeps a single gap, and repeats the sample at its start
        runs[1][0] = runs[0][-1]
    return np.concatenate([signal[run[0] : run[-1] + 1] for run in runs])


def apply_gammatone(signal: np.ndarray, center: float, sample_rate: int) -> np.ndarray:
    """Filter `signal` with Slaney's four second-order sections, at unit gain at `center` Hz."""
    angle = 2 * np.pi * center / sample_rate
    radius = np.exp(-1.019 * 2 * np.pi * (center / 9.26449 + 24.7) / sample_rate)
    slopes = [sign * np.sqrt(3 + side * 2**1.5) for side in (1, -1) for sign in (1, -1)]
    poles = [1, -2 * radius * np.cos(angle), radius**2]
    sections = [[1, -radius * (np.cos(angle) + s * np.sin(angle)), 0, *poles] for s in slopes]
    return sig.sosfilt(sections, signal) / np.abs(sig.sosfreqz(sections, [angle])[1])


def srmr(signal: np.ndarray, sample_rate: int, normalized: bool = False) -> float:
    """Return the SRMR of `signal` at 8 or 16 kHz, or its SRMR-norm if `normalized`."""
    speech, corner = remove_pauses(signal, sample_rate), 9.26449 * 24.7
    centers = np.geomspace(125 + corner, sample_rate / 2 + corner, 24)[:-1] - corner
    envelopes = np.abs(sig.hilbert([apply_gammatone(speech, f, sample_rate) for f in centers]))

    hop = sample_rate * 64 // 1000
    modulation_frequencies = np.geomspace(4, 30 if normalized else 128, 8)
    warped = np.tan(np.pi * modulation_frequencies / sample_rate)
    band_energies = []
    for w in warped:
        denominator = [1 + w / 2 + w**2, 2 * w**2 - 2, 1 - w / 2 + w**2]
        power = sig.lfilter([w / 2, 0, -w / 2], denominator, envelopes) ** 2
        padded = np.pad(power, ((0, 0), (3 * hop, -speech.size % hop)))
        frames = np.lib.stride_tricks.sliding_window_view(padded, 4 * hop, axis=1)[:, ::hop]
        band_energies.append(np.einsum("cft,t->cf", frames, np.hamming(4 * hop) ** 2))
    energies = np.stack(band_energies, 1)  # channel, band, frame
    if normalized:
        peak = energies.mean(0).max()
        energies = energies.clip(peak / 1000, peak)

    mean = energies.mean(2)
    channel = np.argmax(np.cumsum(mean.sum(1)) > 0.9 * mean.sum())
    cutoffs = modulation_frequencies - warped / 2 * sample_rate / (2 * np.pi)
    band_count = np.sum(cutoffs <= centers[channel] / 9.26449 + 24.7)
    return float(mean[:, :4].sum() / mean[:, 4:band_count].sum())
