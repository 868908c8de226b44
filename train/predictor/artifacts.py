"""Artifacts of a recording or a generator: garbled speech, and loud transients."""

import numpy as np
from scipy import signal as sig

from jaxstoi.dsp.resample import RATE
from train.predictor.signals import (
    SAMPLE_COUNT,
    TIMES,
    Random,
    draw_bernoulli,
    draw_choice,
    draw_log_uniform,
    make_white_noise,
    normalize_rms,
)


def _scramble_blocks(speech: np.ndarray, rng: Random) -> np.ndarray:
    """Shuffle, reverse or repeat short blocks of `speech`, with or without crossfades."""
    hop = int(RATE * draw_log_uniform(rng, 0.025, 0.16))
    fade_size = int(hop * draw_choice(rng, {0: 3, 0.1: 1, 0.5: 1}))
    block_count = -(-SAMPLE_COUNT // hop)
    starts, offsets = np.arange(block_count) * hop, np.arange(hop + fade_size)
    kind = draw_choice(rng, {"shuffled": 4, "jumbled": 2, "reversed": 2, "repeated": 1})
    if kind == "reversed":
        offsets = offsets[::-1]
    elif kind == "repeated":
        is_kept = rng.random(block_count) < rng.uniform(0.2, 0.6)
        starts = np.maximum.accumulate(np.where(is_kept, starts, 0))
    else:
        displacement = SAMPLE_COUNT if kind == "shuffled" else hop * rng.uniform(1, 4)
        starts = starts[np.argsort(starts + rng.normal(0, displacement, block_count))]
    blocks = speech.take(starts[:, None] + offsets, mode="wrap")
    fade_in = np.linspace(0, 1, fade_size, dtype=np.float32)
    blocks[1:, :fade_size] += (blocks[:-1, hop:] - blocks[1:, :fade_size]) * (1 - fade_in)
    return blocks[:, :hop].ravel()[:SAMPLE_COUNT]


def garble_speech(speech: np.ndarray, rng: Random) -> np.ndarray:
    """Reverse or scramble all of `speech`, or a random span of it."""
    garbled = speech[::-1] if draw_bernoulli(rng, 0.55) else _scramble_blocks(speech, rng)
    if draw_bernoulli(rng, 0.75):
        return garbled.copy()
    is_garbled = np.abs(TIMES - rng.uniform(0, TIMES[-1])) < rng.uniform(0.4, 1.6)
    return np.where(is_garbled, garbled, speech)


def make_transient(size: int, rate: int, rng: Random) -> np.ndarray:
    """Return a thud, a noise burst or a beep of `size` samples at `rate` Hz, with an RMS of 1."""
    times = np.arange(size) / rate
    tone = np.sin(2 * np.pi * draw_log_uniform(rng, 40, 2000) * times + rng.uniform(0, 7))
    pole = 1 - draw_log_uniform(rng, 0.01, 1.5)
    noise = sig.lfilter([1], [1, -pole], make_white_noise(rng, size))
    envelopes = np.hanning(size), np.exp(-6 * times / times[-1]), np.ones(size)
    sound = tone if draw_bernoulli(rng, 0.45) else noise
    return normalize_rms(sound * envelopes[rng.integers(len(envelopes))]).astype(np.float32)
