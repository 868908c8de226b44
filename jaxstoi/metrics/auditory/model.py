"""The parts that HASPI and HASQI share: settings, the auditory pipeline and the cepstral basis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import compute_inverse_norm, compute_peak, mask_padding
from jaxstoi.engine.measure import (
    Clip,
    FailureFlag,
    Measure,
    Result,
    compute_failure_flags,
    get_level_extra_name,
)
from jaxstoi.metrics.auditory import cochlea, preprocessing, prescription
from jaxstoi.metrics.auditory.gammatone import BAND_COUNT
from jaxstoi.metrics.auditory.preprocessing import MODEL_RATE

THRESHOLD_DB = 2.5  # above the hearing threshold; a quieter reference counts as silent
_PADDING_MULTIPLE = 4608  # samples; every later stage's rows then fill complete SIMD vectors
_MIN_SECONDS, _MIN_TRIMMED_SECONDS, _MAX_SECONDS = 0.5, 0.4, 120
_NOISE_PERIOD = 65_521

# Cosines of 0.5 to 2.5 cycles across the bands. The zeroth coefficient, loudness, is not used.
_COSINES = np.cos(np.pi * np.outer(np.arange(1, 6), np.arange(BAND_COUNT)) / (BAND_COUNT - 1))
CEPSTRAL_BASIS = _COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True)


class AuditoryParams(NamedTuple):
    """The options of a run. It is a pytree, so a new value needs no recompilation."""

    full_scale_db_spl: Array | np.float64
    key: Array | np.ndarray | None
    noise_scale: np.float64  # 1, or 0 to disable the model's noise
    limits_db_spl: np.ndarray  # the reference's minimum and maximum; the degraded signal's maximum


@functools.cache
def _generate_noise_table() -> np.ndarray:
    # RandomState, unlike Generator, guarantees the same values in every NumPy release.
    return np.random.RandomState(2021).standard_normal(_NOISE_PERIOD)


def make_noise_source(
    settings: AuditoryParams, sample_count: int, dtype: np.dtype
) -> Callable[[Array | int], Array]:
    """Return a function from a channel index below 64 to `sample_count` Gaussian samples.

    `settings.key` selects their offset in a table. They do not depend on the padding, and repeat
    after 2.7 s at the model's rate.
    """
    key = settings.key
    offset = 0 if key is None else jax.random.randint(key, (), 0, _NOISE_PERIOD, jnp.int32)
    table = jnp.tile(_generate_noise_table().astype(dtype), 2 + sample_count // _NOISE_PERIOD)
    table *= jnp.asarray(settings.noise_scale, dtype)
    return lambda channel: lax.dynamic_slice(
        table, [(offset + 1021 * channel) % _NOISE_PERIOD], [sample_count]
    )


def is_audible(levels: Float[Array, "bands frames"]) -> Array:
    """Return for each frame whether the mean amplitude of `levels`, in dB, is above threshold."""
    return cochlea.db_to_amplitude(lax.stop_gradient(levels)).mean(0) > 10 ** (THRESHOLD_DB / 20)


def compute_absolute_correlation(x: Array, y: Array, mask: Array) -> Array:
    """Return the absolute correlation of `x` and `y` along the last axis, where `mask` is set."""
    mask = jnp.broadcast_to(mask, x.shape)
    frame_count = jnp.maximum(mask.sum(-1, x.dtype, keepdims=True), 1)
    x, y = (jnp.where(mask, s, 0) for s in (x, y))
    x, y = (jnp.where(mask, s - s.sum(-1, keepdims=True) / frame_count, 0) for s in (x, y))
    return (
        jnp.abs((x * y).sum(-1))
        * compute_inverse_norm((x * x).sum(-1))
        * compute_inverse_norm((y * y).sum(-1))
    )


class CochleaInput(NamedTuple):
    """A preprocessed pair of signals, bound to the cochlear model."""

    summarize_bands: Callable[[Callable[..., Any]], Any]  # takes `summarize`, as in `cochlea`
    size: int  # in samples, with padding
    length: Array  # in samples, without padding
    dtype: np.dtype


def build_auditory_measure(
    name: str,
    compute_score: Callable[[CochleaInput, AuditoryParams], tuple[Array, Array]],
    is_aided: bool,
) -> Measure:
    """Return the measure `name`. `compute_score` returns a score and whether it is valid.

    If `is_aided`, the reference passes through NAL-R and the listener's ear. Otherwise it passes
    through a normal ear. A score is invalid if the reference is inaudible.
    """

    def score_clip(clip: Clip, settings: AuditoryParams, sample_rate: int) -> Result:
        peaks = {role: compute_peak(signal) for role, signal in clip.signals.items()}
        dtype = clip.signals["degraded"].dtype
        (x, length), (y, _) = (
            preprocessing.resample_to_model_rate(
                jnp.where(jnp.isfinite(peaks[role]), clip.signals[role], 0),
                clip.length,
                sample_rate,
            )
            for role in ("reference", "degraded")
        )
        x, y = (jnp.pad(signal, (0, -signal.size % _PADDING_MULTIPLE)) for signal in (x, y))
        x, y, length = preprocessing.align_and_trim(x, y, length)
        full_scale_db_spl = jnp.asarray(settings.full_scale_db_spl, dtype)
        hearing_levels = clip.inputs.astype(dtype)
        reference_power = preprocessing.compute_mean_square(x, length)
        reference_level = full_scale_db_spl + cochlea.power_to_db(
            lax.stop_gradient(reference_power)
        )
        if is_aided:
            x = mask_padding(prescription.apply_nal_r(x, hearing_levels, MODEL_RATE), length)
        signals = preprocessing.apply_middle_ear(x), preprocessing.apply_middle_ear(y)
        audiograms = (hearing_levels if is_aided else 0 * hearing_levels, hearing_levels)
        summarize_bands = functools.partial(
            cochlea.summarize_bands, signals, audiograms, length, full_scale_db_spl
        )
        value, is_valid = compute_score(
            CochleaInput(summarize_bands, x.size, length, dtype), settings
        )

        has_enough_sound = is_valid & (length >= round(_MIN_TRIMMED_SECONDS * MODEL_RATE))
        degraded_power = preprocessing.compute_mean_square(clip.signals["degraded"], clip.length)
        degraded_level = full_scale_db_spl + cochlea.power_to_db(lax.stop_gradient(degraded_power))
        min_level, max_level, max_degraded_level = jnp.asarray(settings.limits_db_spl, dtype)
        failure_flags = compute_failure_flags(
            peaks["reference"], peaks["degraded"], has_enough_sound
        )
        for flag, is_set in {
            FailureFlag.WRONG_LEVEL: (reference_level < min_level) | (reference_level > max_level),
            FailureFlag.DEGRADED_TOO_LOUD: degraded_level > max_degraded_level,
        }.items():
            failure_flags |= is_set.astype(jnp.int32) * int(flag)
        extras = {
            get_level_extra_name(name): reference_level,
            get_level_extra_name(name, "degraded"): degraded_level,
        }
        return Result({name: value}, {name: failure_flags}, extras)

    return Measure(
        {name: "reference"},
        score_clip,
        min_sample_count=lambda sample_rate: -(-sample_rate // round(1 / _MIN_SECONDS)),
        too_short_message=(
            f"has less than {_MIN_TRIMMED_SECONDS} s of sound, or none that can be heard"
        ),
        max_seconds=_MAX_SECONDS,
        extras=lambda signals: {
            get_level_extra_name(name): (),
            get_level_extra_name(name, "degraded"): (),
        },
        has_item_gradients=True,
        chunk_seconds=8.5,
        memory_factor=8,
        selects_ear_separately=True,
    )
