"""A synthetic speech-like signal that needs no audio file."""

import numpy as np
from scipy import signal

RATE = 16_000


def generate_syllables(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Return `seconds` of filtered pulse-and-noise bursts. As in read speech, a sixth is silent."""
    syllables = []
    for _ in range(round(seconds * 5)):
        source = (np.arange(RATE // 5) % rng.integers(70, 160) == 0) + 0.03 * rng.normal(
            size=RATE // 5
        )
        formant = signal.lfilter(*signal.iirpeak(rng.uniform(300, 2500), 2, fs=RATE), source)
        level = rng.uniform(0.3, 1) if rng.random() > 0.15 else 1e-3
        syllables.append(level * formant * signal.windows.tukey(formant.size))
    return np.concatenate(syllables)
