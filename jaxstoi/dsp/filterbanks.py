"""The coefficients of SRMR's two filterbanks, in the forms that `modulation_energy` applies."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

CHANNEL_COUNT, MODULATION_BAND_COUNT = 23, 8
ENVELOPE_RATE = 4000
STEP, LEAD = 64, 4  # envelope samples in a step, and of context on each side of it
OUTPUT_COUNT = STEP // 2  # a band's power is taken at half the envelope's rate
_EAR_Q, _MIN_BANDWIDTH = 9.26449, 24.7
_NEIGHBOR_OFFSETS = np.arange(-2, 4)  # for interpolating the envelope to the signal's rate


def compute_erb_frequencies(min_frequency: float, max_frequency: float, count: int) -> np.ndarray:
    """Return `count` frequencies in Hz, equally spaced on the ERB scale, including both limits."""
    corner = _EAR_Q * _MIN_BANDWIDTH
    return np.geomspace(min_frequency + corner, max_frequency + corner, count) - corner


def _compute_center_frequencies(sample_rate: int) -> Float[np.ndarray, "23"]:
    return compute_erb_frequencies(125, sample_rate / 2, CHANNEL_COUNT + 1)[:-1]


def compute_erb(frequencies: np.ndarray) -> np.ndarray:
    """Return the equivalent rectangular bandwidth at `frequencies`. Both are in Hz."""
    return frequencies / _EAR_Q + _MIN_BANDWIDTH


def compute_bandwidths(sample_rate: int) -> Float[np.ndarray, "23"]:
    return compute_erb(_compute_center_frequencies(sample_rate))


@functools.cache
def compute_gammatone_responses(sample_rate: int, size: int) -> Complex[np.ndarray, "23 size/2"]:
    """Return the responses of Slaney's filters at the bins below Nyquist of a `size`-point DFT."""
    angles = 2 * np.pi * _compute_center_frequencies(sample_rate)[:, None] / sample_rate
    radii = np.exp(-1.019 * 2 * np.pi * compute_bandwidths(sample_rate)[:, None] / sample_rate)

    def compute_response(frequencies: np.ndarray) -> np.ndarray:
        z = radii * np.exp(-1j * frequencies)
        slopes = [sign * np.sqrt(3 + side * 2**1.5) for side in (1, -1) for sign in (1, -1)]
        zeros = np.prod([1 - z * (np.cos(angles) + s * np.sin(angles)) for s in slopes], axis=0)
        return zeros / (1 - 2 * z * np.cos(angles) + z**2) ** 4

    return compute_response(2 * np.pi * np.arange(size // 2) / size) / np.abs(
        compute_response(angles)
    )


def _compute_modulation_frequencies(
    max_frequency: float, sample_rate: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the band centres from 4 to `max_frequency` Hz, and their bilinear prewarping."""
    frequencies = np.geomspace(4, max_frequency, MODULATION_BAND_COUNT)
    return frequencies, np.tan(np.pi * frequencies / sample_rate)


def compute_lower_cutoffs(max_frequency: float, sample_rate: int) -> Float[np.ndarray, "8"]:
    frequencies, warped = _compute_modulation_frequencies(max_frequency, sample_rate)
    return frequencies - warped / 2 * sample_rate / (2 * np.pi)


def _design_envelope_rate_filter(w: float, factor: int) -> tuple[np.ndarray, complex, complex]:
    """Return a band-pass filter (Q = 2) for an envelope that is interpolated by `factor`.

    `w` is the prewarped centre frequency. The result is the impulse response from index -2 on, and
    c and p of its tail, Re(c p^index).
    """
    denominator = np.array([1 + w / 2 + w**2, 2 * w**2 - 2, 1 - w / 2 + w**2])
    pole = max(np.roots(denominator), key=np.imag)
    residue = w / denominator[0] * (1 - pole**-2) / (1 - pole.conjugate() / pole)
    times = np.arange((STEP + 3 * LEAD) * factor)
    response = (residue * pole**times).real
    response[0] = w / 2 / denominator[0]
    # Lagrange weights, indexed by the phase between two envelope samples and by the neighbour.
    powers = np.vander(np.arange(factor) / factor, _NEIGHBOR_OFFSETS.size)
    weights = powers @ np.linalg.inv(np.vander(_NEIGHBOR_OFFSETS))
    polyphase = response.reshape(-1, factor).T
    taps = sum(map(np.convolve, polyphase, weights))
    scale = (
        pole ** np.arange(factor) @ weights @ pole ** (-factor * _NEIGHBOR_OFFSETS.astype(float))
    )
    return np.asarray(taps), residue * scale, pole**factor


class ModulationFilterMatrices(NamedTuple):
    """Modulation filters as matrix products. Earlier steps enter as one complex state per band."""

    drive: Float[np.ndarray, "64 2*bands"]  # maps a step's input to its term in the next state
    decay: Complex[np.ndarray, " bands"]  # of the state over a step
    output: Float[np.ndarray, "72+2*bands bands*32"]  # from the input and the state


@functools.cache
def build_modulation_recursion(
    max_frequencies: tuple[float, ...], sample_rate: int
) -> ModulationFilterMatrices:
    """Return the filters of eight bands for each of `max_frequencies`, in Hz.

    Complex values are stored as all real parts, then all imaginary parts.
    """
    warped = np.concatenate(
        [
            _compute_modulation_frequencies(max_frequency, sample_rate)[1]
            for max_frequency in max_frequencies
        ]
    )
    filters = [_design_envelope_rate_filter(w, sample_rate // ENVELOPE_RATE) for w in warped]
    taps, scales, poles = map(np.array, zip(*filters, strict=True))
    times = LEAD + 2 * np.arange(OUTPUT_COUNT)
    index = times - np.arange(STEP + 2 * LEAD)[:, None] - _NEIGHBOR_OFFSETS[0]
    direct = np.where(index >= 0, taps[:, index.clip(0)], 0).swapaxes(0, 1)
    state_response = np.eye(poles.size)[..., None] * (scales[:, None] * poles[:, None] ** times)
    drive = poles ** (STEP - np.arange(STEP)[:, None])
    output = np.concatenate([direct, state_response.real, -state_response.imag])
    return ModulationFilterMatrices(
        np.hstack([drive.real, drive.imag]), poles**STEP, output.reshape(len(output), -1)
    )
