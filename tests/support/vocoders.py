"""Phase-destroying processing, for signals at 16 kHz."""

import itertools

import numpy as np
from scipy import signal as sig


def apply_vocoder(speech, rng, carrier="noise"):
    """Vocode `speech` in 12 bands without delay. `carrier` is "noise" or "pulses" (at 120 Hz)."""
    source = (
        rng.normal(size=speech.size) if carrier == "noise" else np.arange(speech.size) % 133 == 0
    )
    smoothing = sig.butter(2, 50, fs=16000, output="sos")
    edges, output = np.geomspace(100, 7000, 13), np.zeros(speech.size)
    for band in itertools.pairwise(edges):
        sos = sig.butter(2, band, "bandpass", fs=16000, output="sos")
        envelope = sig.sosfiltfilt(smoothing, np.abs(sig.sosfiltfilt(sos, speech)))
        excitation = sig.sosfiltfilt(sos, source.astype(float))
        output += envelope * excitation / excitation.std()
    return output


def resynthesize_phase(speech, rng, iterations=8):
    """Reconstruct `speech` from its magnitudes by Griffin-Lim: the same pitch, another phase."""
    transform = sig.ShortTimeFFT(sig.get_window("hann", 512), 128, 16000)
    magnitudes = np.abs(transform.stft(speech))
    phases = rng.uniform(0, 2 * np.pi, magnitudes.shape)
    for _ in range(iterations):
        output = transform.istft(magnitudes * np.exp(1j * phases), k1=speech.size)
        phases = np.angle(transform.stft(output))
    return output
