"""Random augmentations. Signals are float32 at 10 kHz, which is the rate that STOI works at."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import fft
from scipy import signal as sig

from jaxstoi import degradations
from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.resample import RATE
from train import material

Random = np.random.Generator

SAMPLE_COUNT = 384 * HOP  # of every example: 4.9 s
TIMES = np.arange(SAMPLE_COUNT, dtype=np.float32) / RATE
FREQUENCIES = fft.rfftfreq(SAMPLE_COUNT, 1 / RATE).astype(np.float32)
OCTAVES = np.log2(np.maximum(FREQUENCIES, 40) / 1000)  # from 1 kHz
# SciPy caches the plans of only a few FFT sizes, and planning costs more than the transform.
_SOURCE_SIZES = 4096 * np.array([10, 12, 14, 15, 16, 18, 20, 21, 24, 27, 32, 40])
_RESPONSE_SIZE = 2**14


def draw_bernoulli(rng: Random, probability: float) -> bool:
    return rng.uniform() < probability


def draw_choice[Key](rng: Random, weights_by_key: Mapping[Key, float]) -> Key:
    """Return a key of `weights_by_key`, with a probability proportional to its value."""
    weights = np.array(list(weights_by_key.values()), float)
    return list(weights_by_key)[rng.choice(len(weights_by_key), p=weights / weights.sum())]


def draw_log_uniform(rng: Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.uniform()


def db_to_gain(level_db: float | np.ndarray) -> Any:
    return np.exp(np.float32(level_db) * np.float32(np.log(10) / 20))


def normalize_rms(signal: np.ndarray) -> np.ndarray:
    """Scale `signal` to an RMS of 1."""
    return signal / np.sqrt(np.mean(signal * signal) + np.float32(1e-30))


def make_white_noise(rng: Random, size: int = SAMPLE_COUNT) -> np.ndarray:
    return rng.standard_normal(size, np.float32)


def make_random_curve(rng: Random, knot_rate: float) -> np.ndarray:
    """Return a piecewise linear curve through `knot_rate` standard normal values per second."""
    hop = min(int(RATE / knot_rate), SAMPLE_COUNT)
    knots = make_white_noise(rng, SAMPLE_COUNT // hop + 3)
    ramp = np.arange(hop, dtype=np.float32) / hop
    segments = knots[:-1, None] + np.diff(knots)[:, None] * ramp
    return segments.ravel()[rng.integers(hop) :][:SAMPLE_COUNT]


def make_random_equaliser(rng: Random, level_db: float) -> np.ndarray:
    """Return a gain for each of `FREQUENCIES`: a tilt, and ripples of about `level_db`."""
    knots = np.linspace(OCTAVES[0], OCTAVES[-1], rng.integers(4, 16))
    curve = level_db * (rng.normal(size=knots.size) + knots * rng.normal(0, 0.5))
    return db_to_gain(np.interp(OCTAVES, knots, curve))


def apply_filter(signal: np.ndarray, gains: np.ndarray) -> np.ndarray:
    return fft.irfft(fft.rfft(signal) * gains)


def apply_mask(
    signal: np.ndarray,
    hop: int,
    compute_mask: Callable[..., np.ndarray],
    *other_signals: np.ndarray,
) -> np.ndarray:
    """Multiply the STFT of `signal` by `compute_mask` of it and the STFTs of `other_signals`."""
    window = np.sqrt(sig.get_window("hann", 2 * hop)).astype(np.float32)

    def compute_stft(samples: np.ndarray) -> np.ndarray:
        halves = samples.reshape(-1, hop)
        return fft.rfft(np.hstack([halves, np.roll(halves, -1, 0)]) * window).T

    spectra = compute_stft(signal)
    mask = compute_mask(spectra, *map(compute_stft, other_signals)).astype(np.float32)
    frames = fft.irfft((spectra * mask).T) * window
    return (frames[:, :hop] + np.roll(frames[:, hop:], 1, 0)).ravel()


def select_source_size(speed: float) -> int:
    """Return the source length, in samples, that gives an example at about the factor `speed`."""
    exact_size = SAMPLE_COUNT * speed * material.RATE / RATE
    return _SOURCE_SIZES[np.abs(np.log(_SOURCE_SIZES / exact_size)).argmin()]


def warp_time(source: np.ndarray, rng: Random) -> np.ndarray:
    """Resample `source` with a randomly varying speed, and therefore pitch."""
    knots = rng.normal(0, rng.uniform(0.02, 0.12), rng.integers(4, 25))
    indices = np.arange(source.size)
    speeds = np.exp(np.interp(indices, np.linspace(0, source.size, knots.size), knots))
    return np.float32(np.interp(np.cumsum(speeds) / speeds.mean(), indices, source))


def resample_to_example(source: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Resample `source` to `SAMPLE_COUNT` samples, which sets its speed, and filter by `gains`."""
    spectrum = fft.rfft(source)[: gains.size] * gains[: source.size // 2 + 1]
    return normalize_rms(fft.irfft(spectrum, SAMPLE_COUNT))


def _synthesize_room(rng: Random) -> np.ndarray:
    """Return an impulse response with early reflections, and a tail that builds up.

    Low frequencies decay more slowly than high ones.
    """
    rt60, drr_db = draw_log_uniform(rng, 0.12, 2.2), rng.uniform(-9, 16)
    tail = degradations.room_response(rt60, RATE, rng)[1:].astype(np.float32)
    times = TIMES[: tail.size]
    low_band = sig.lfilter([0.4], [1, -0.6], tail)
    tail = low_band + (tail - low_band) * db_to_gain(-60 * times / rt60 * rng.uniform(0, 0.7))
    tail *= np.minimum(times / draw_log_uniform(rng, 0.002, 0.05), 1)
    delays = rng.integers(8, int(RATE * rng.uniform(0.01, 0.08)), rng.integers(0, 14))
    tail[delays] += rng.normal(size=delays.size) * tail.size**0.5 * tail.std() * rng.uniform(0, 0.5)
    return np.r_[1, normalize_rms(tail) / tail.size**0.5 * db_to_gain(-drr_db)].astype(np.float32)


def _augment_room(measured_response: np.ndarray, rng: Random) -> np.ndarray:
    """Return `measured_response` from its direct sound on, at a random room size and distance."""
    response = sig.resample_poly(measured_response[: 2 * material.RATE], rng.integers(6, 17), 16)
    response = response[degradations.direct_sound(response) :]
    response[25:] *= db_to_gain(rng.uniform(-12, 4))
    return response


def add_reverberation(
    signal: np.ndarray, measured_responses: list[np.ndarray], rng: Random
) -> np.ndarray:
    """Convolve `signal` with a synthetic response, or an augmented one of `measured_responses`."""
    is_synthetic = not measured_responses or draw_bernoulli(rng, 0.7)
    if is_synthetic:
        response = _synthesize_room(rng)
    else:
        response = _augment_room(measured_responses[rng.integers(len(measured_responses))], rng)
    response = np.pad(response, (0, _RESPONSE_SIZE))[:_RESPONSE_SIZE]
    return normalize_rms(degradations.reverberate(signal, response, 0))
