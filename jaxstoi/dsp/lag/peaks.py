"""The position and the shape of a peak in a correlation or an impulse response."""

import numpy as np

MAX_FILTER_DELAY_SECONDS = 0.00175  # a narrow causal filter delays speech by up to 1.5 ms


def interpolate_peak(before: np.ndarray, peak: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the offset from `peak`, within +-1, of the vertex of a parabola through 3 values."""
    return np.clip(0.5 * (before - after) / np.minimum(before - 2 * peak + after, -1e-20), -1, 1)


def measure_asymmetry(response: np.ndarray, noise_level: float) -> tuple[float, float, float]:
    """Measure how much the peak in the middle of `response` differs from a pure delay.

    A delay, with any real gain at each frequency, has a response that is symmetric about its peak.
    The response of a causal filter or a room is not.

    Args:
        response: An odd number of samples.
        noise_level: The standard deviation of the error of each sample.

    Returns:
        The offset in samples of the centre of symmetry from the middle, the odd part's share of the
        energy of `response` without its noise, and the standard error of that share.
    """
    size = response.size
    spectrum = np.fft.rfft(np.fft.ifftshift(response.astype(float)))
    spectrum *= np.sign(spectrum.real.sum())
    frequencies, offset = 2 * np.pi * np.fft.rfftfreq(size), 0.0
    for _ in range(3):  # Newton's method, for the maximum of the interpolated response
        shifted = spectrum * np.exp(1j * frequencies * offset)
        curvature = max(frequencies**2 @ shifted.real, 1e-30)
        offset -= np.clip(frequencies @ shifted.imag / curvature, -1, 1)
    shifted = spectrum * np.exp(1j * frequencies * offset)
    noise_energy = size * noise_level**2
    odd_energy = 2 * np.sum(shifted.imag**2) / size - noise_energy / 2
    energy = max(np.sum(response.astype(float) ** 2) - noise_energy, 1e-30)
    return offset, odd_energy / energy, noise_energy * np.sqrt(2 / size) / energy
