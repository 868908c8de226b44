"""A random pair of clean and degraded speech: room, noise, enhancer and transmission."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxstoi.dsp.resample import RATE
from train import gains
from train.predictor import artifacts, networks, signals
from train.predictor.codecs import apply_random_codec
from train.predictor.networks import Network
from train.predictor.signals import (
    FREQUENCIES,
    SAMPLE_COUNT,
    Random,
    db_to_gain,
    draw_bernoulli,
    draw_choice,
    draw_log_uniform,
    normalize_rms,
)
from train.predictor.sounds import SoundSampler

_NOISE_FLOOR = signals.make_white_noise(np.random.default_rng(0))


def _apply_random_mask(speech: np.ndarray, noisy: np.ndarray, rng: Random) -> np.ndarray:
    """Enhance `noisy` with a blind mask, or with an oracle mask that uses `speech`."""
    hop = draw_choice(rng, {96: 1, 128: 2, 192: 2, 256: 1})
    method: Callable[..., np.ndarray] = draw_choice(
        rng,
        {
            gains.compute_wiener_gains: 2,
            gains.compute_subtraction_gains: 2,
            gains.compute_perturbed_mask: 4,
            gains.compute_ideal_mask: 2,
        },
    )
    if method in (gains.compute_wiener_gains, gains.compute_subtraction_gains):
        return signals.apply_mask(noisy, hop, functools.partial(method, rng=rng))
    return signals.apply_mask(
        noisy, hop, lambda mixture, target: method(target, mixture - target, rng), speech
    )


def _apply_clipping(signal: np.ndarray, rng: Random) -> np.ndarray:
    driven = signal / (np.abs(signal).max() + 1e-20) * draw_log_uniform(rng, 1.5, 50)
    return np.tanh(driven) if draw_bernoulli(rng, 0.3) else np.clip(driven, -1, 1)


def _apply_dropouts(signal: np.ndarray, rng: Random) -> np.ndarray:
    packet_size = int(RATE * draw_log_uniform(rng, 0.01, 0.25))
    is_lost = rng.random(SAMPLE_COUNT // packet_size + 1) < draw_log_uniform(rng, 0.02, 0.45)
    residual_gain = draw_choice(rng, {0: 3, draw_log_uniform(rng, 0.003, 0.2): 1})
    return np.where(np.repeat(is_lost, packet_size)[:SAMPLE_COUNT], signal * residual_gain, signal)


def _draw_band_pass(rng: Random) -> np.ndarray:
    """Return the gains of a telephone band, the band of an 8 kHz recording, or a random band."""
    bands: dict[tuple[float, float], float] = {(300, 3400): 2, (20, 3850): 2, (0, 0): 2}
    low, high = draw_choice(rng, bands)
    low, high = low or draw_log_uniform(rng, 50, 600), high or draw_log_uniform(rng, 1500, 6000)
    order = draw_choice(rng, {2: 1, 4: 2, 8: 2, 30: 2})
    frequencies = np.maximum(FREQUENCIES, 1).astype(float)
    low_attenuation = 1 + (low / frequencies) ** (2 * min(order, 8))
    high_attenuation = 1 + (frequencies / high) ** (2 * order)
    magnitudes = (low_attenuation * high_attenuation) ** -0.5
    return np.where((frequencies < 4000) | (high > 3900), magnitudes, 0).astype(np.float32)


def _draw_snr_db(talker_count: int, rng: Random) -> float:
    """Return an SNR at which the target is the loudest talker if `talker_count` is 1 to 3."""
    min_snr_db = {1: 1, 2: -1, 3: -4}.get(talker_count, -16)
    return rng.uniform(min_snr_db, 22) if draw_bernoulli(rng, 0.9) else rng.uniform(22, 45)


class Scene(NamedTuple):
    """Signals that are expensive to make, and so are reused in several pairs."""

    reference: np.ndarray
    reverberant: np.ndarray
    noise: np.ndarray
    talker_count: int  # in the noise

    @classmethod
    def draw(cls, sampler: SoundSampler, rng: Random) -> "Scene":
        speech = sampler.draw_speech(rng)
        reverberant = signals.add_reverberation(speech, sampler.rooms, rng)
        return cls(speech, reverberant, *sampler.draw_noise(rng))


class Pair(NamedTuple):
    reference: np.ndarray
    degraded: np.ndarray
    recorded: np.ndarray  # the degraded signal, sometimes with a transient that the labels ignore
    has_speech: bool  # whether the degraded signal contains the reference


def _add_transient(signal: np.ndarray, rng: Random) -> np.ndarray:
    if draw_bernoulli(rng, 0.4):
        size = int(RATE * draw_log_uniform(rng, 0.003, 0.11))
    else:
        size = int(RATE * rng.uniform(0.05, 0.11))
    start, signal = rng.integers(SAMPLE_COUNT - size), normalize_rms(signal)
    transient = artifacts.make_transient(size, RATE, rng)
    signal[start : start + size] += transient * db_to_gain(rng.uniform(12, 55))
    return signal


_KIND_WEIGHTS = {
    "clean": 6,
    "quiet": 4,
    "noisy": 62,
    "masked": 7,
    "network": 13,
    "coded": 4,
    "garbled": 3,
}


def draw_pair(scenes: Sequence[Scene], enhancers: Mapping[Network, float], rng: Random) -> Pair:
    """Return a random pair made from two of `scenes`. `enhancers` maps to sampling weights."""
    speech_scene, noise_scene = (scenes[n] for n in rng.integers(len(scenes), size=2))
    # Babble alone is drawn often: it differs little from speech that it masks.
    if noise_scene.talker_count > 5:
        no_speech_weight = 14
    elif noise_scene.talker_count:
        no_speech_weight = 0
    else:
        no_speech_weight = 5
    kind = draw_choice(rng, _KIND_WEIGHTS | {"no speech": no_speech_weight})
    is_reverberant = draw_bernoulli(rng, {"clean": 0, "quiet": 0.5, "noisy": 0.32}.get(kind, 0.08))
    reference = speech_scene.reference
    speech = speech_scene.reverberant if is_reverberant else reference
    shift = rng.integers(SAMPLE_COUNT)
    degraded, noise = speech, np.roll(noise_scene.noise, shift if draw_bernoulli(rng, 0.5) else 0)
    if kind == "garbled":
        degraded = artifacts.garble_speech(speech, rng)
    if kind == "no speech":
        degraded = noise
    elif kind in ("noisy", "masked", "network"):
        degraded = speech + noise * db_to_gain(-_draw_snr_db(noise_scene.talker_count, rng))
    elif kind in ("coded", "garbled") and draw_bernoulli(rng, 0.25):
        degraded = degraded + noise * db_to_gain(-rng.uniform(12, 35))
    if kind == "masked":
        degraded = _apply_random_mask(speech, degraded, rng)
    elif kind == "network":
        degraded = networks.apply_enhancer(degraded, draw_choice(rng, enhancers), rng)
    if draw_bernoulli(rng, 0.25 if kind == "clean" else 0.09):
        band_gains = _draw_band_pass(rng)
        degraded = signals.apply_filter(degraded, band_gains)
        if kind == "clean" or draw_bernoulli(rng, 0.5):
            reference = signals.apply_filter(reference, band_gains)
    rate_factor = {"clean": 0, "quiet": 7}.get(kind, 1)
    for distort, probability in {_apply_clipping: 0.03, _apply_dropouts: 0.03}.items():
        if draw_bernoulli(rng, rate_factor * probability):
            degraded = distort(degraded, rng)
    if kind == "coded" or (kind == "noisy" and draw_bernoulli(rng, 0.01)):
        degraded = apply_random_codec(degraded, rng)
    if draw_bernoulli(rng, 0.6):  # a recorder's noise floor
        noise_floor = np.roll(_NOISE_FLOOR, rng.integers(SAMPLE_COUNT))
        degraded = normalize_rms(degraded) + noise_floor * db_to_gain(rng.uniform(-85, -50))
    has_transient = draw_bernoulli(rng, 0.2 if kind == "clean" else 0.05)
    recorded = _add_transient(degraded, rng) if has_transient else degraded
    return Pair(reference, degraded, recorded, kind != "no speech")
