"""The auditory model of Kates (2013), from the middle ear's output to each band's neural signal.

`_compute_band_responses` follows that paper's block diagram. x is the reference and y the degraded
signal. Levels are in dB SPL up to the outer hair cells, and in dB above threshold after them.
`full_scale_db_spl` is the level of a signal whose RMS is 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float
from scipy.signal import butter, ss2tf

from jaxstoi.dsp import recursions
from jaxstoi.dsp.correlation import find_best_delay, shift_signal
from jaxstoi.dsp.numerics import matmul, safe_sqrt
from jaxstoi.dsp.platforms import prevent_fusion, select_by_platform
from jaxstoi.dsp.recursions import Folded
from jaxstoi.metrics.auditory import gammatone
from jaxstoi.metrics.auditory.audiogram import FREQUENCIES, build_interpolation_matrix
from jaxstoi.metrics.auditory.gammatone import BAND_COUNT, CENTER_FREQUENCIES
from jaxstoi.metrics.auditory.preprocessing import MODEL_RATE

EPSILON = 1e-30  # Kates's code adds it to divisors, and uses it as the minimum power
_COMPRESSION_RATIOS = np.linspace(1.25, 3.5, BAND_COUNT)  # of a normal ear, between the knees
_LOWER_KNEE_DB, _UPPER_KNEE_DB = 30, 100  # SPL
_MAX_LAG = MODEL_RATE // 10  # samples; the search range of each band's alignment
_MAX_GROUP_DELAY = 512  # samples; an upper bound for all filters
_DELAY_SEARCH_BANDS = 4  # the maximum group delay is always in one of the lowest 4 bands
_ACCELERATOR_BATCH_SIZE = 8  # bands
_DELAY_CHECKPOINT = "band_delay"  # saved for the backward pass, to skip the cross-correlations


class HearingLoss(NamedTuple):
    """The parameters of a hearing loss in each band."""

    outer_db: Array  # attenuation by damaged outer hair cells
    inner_db: Array  # attenuation by damaged inner hair cells
    bandwidth: Array  # at low levels, as a multiple of the normal one
    slope: Array  # dB of gain that are lost for each dB above the lower knee


def _compute_hearing_loss(levels: Float[Array, "6"]) -> HearingLoss:
    """Return each band's loss for the audiogram `levels` in dB HL.

    The outer hair cells account for 80% of the loss, until their gain is zero.
    """
    dtype = levels.dtype
    interpolation = build_interpolation_matrix(CENTER_FREQUENCIES, FREQUENCIES).astype(dtype)
    total_db = jnp.maximum(matmul(levels, interpolation), 0)
    span_db = _UPPER_KNEE_DB - _LOWER_KNEE_DB
    outer_db = jnp.minimum(0.8 * total_db, (span_db * (1 - 1 / _COMPRESSION_RATIOS)).astype(dtype))
    slope = 1 - (span_db / _COMPRESSION_RATIOS).astype(dtype) / (span_db - outer_db)
    return HearingLoss(
        outer_db, total_db - outer_db, 1 + outer_db / 50 + 2 * (outer_db / 50) ** 6, slope
    )


class BandResponse(NamedTuple):
    """The response of one band to one signal."""

    envelope: Float[Array, " time"]  # in dB above threshold, once past the inner hair cells
    motion: Float[Array, " time"]  # of the basilar membrane, with that envelope
    level: Float[Array, ""]  # of the whole signal, in dB above threshold


class _Band(NamedTuple):
    filter: gammatone.Filter
    max_bandwidth: Array  # with a total loss of the outer hair cells
    losses: tuple[HearingLoss, HearingLoss]
    band_index: Array | np.ndarray


def power_to_db(power: Array) -> Array:
    """Return `power` in dB. It is constant below -300 dB, so that the gradient stays finite."""
    return 10 / math.log(10) * jnp.log(jnp.maximum(power, EPSILON))


def db_to_amplitude(level: Array) -> Array:
    """Return the amplitude for `level` in dB."""
    return jnp.exp(math.log(10) / 20 * level)


def _compute_mean(power: Folded, length: Array) -> Array:
    """Return the mean of the first `length` samples of `power`, which has zeros after them."""
    total = matmul(np.ones(len(power), power.dtype), power).sum()
    return total / jnp.maximum(length, 1).astype(power.dtype)


def _compute_bandwidth(band: _Band, loss: HearingLoss, control_level: Array) -> Array:
    """Return the bandwidth of `band`, which widens as `control_level` goes from 50 to 100 dB."""
    widening = ((control_level - 50) / 50).clip(0, 1)
    return loss.bandwidth + widening * (band.max_bandwidth - loss.bandwidth)


def _compute_compression_gain(loss: HearingLoss, control_level: Array) -> Array:
    """Return the gain in dB of outer hair cells with `loss`, at `control_level` in dB SPL."""
    knee = _LOWER_KNEE_DB + loss.outer_db
    return (
        -loss.outer_db
        - (jnp.maximum(jnp.minimum(control_level, _UPPER_KNEE_DB), knee) - knee) * loss.slope
    )


@functools.cache
def _design_adaptation_filter() -> tuple[np.ndarray, np.ndarray]:
    """Return `(b, a)` of the inner hair cells' rapid (2 ms) and short-term (60 ms) adaptation.

    It is Kates's circuit of three resistors and two capacitors, with an overshoot of 2.
    """
    r1, r2, r3 = 0.5, 0.25, 0.25
    capacitances = MODEL_RATE * np.diag([0.002 * (r1 + r2), 0.06 * r2 / (r1 + r2)])
    inverse = np.linalg.inv(np.array([[r1 + r2, -r1], [-r3, r2 + r3]]) + capacitances)
    transition, input_matrix = inverse @ capacitances, inverse[:, :1] * r2
    b, a = ss2tf(transition, input_matrix, -transition[:1] / r1, (1 - input_matrix[:1]) / r1)
    return b[0], a


def _apply_outer_hair_cells(
    band: _Band, signal: Folded, loss: HearingLoss, length: Array, full_scale_db_spl: Array
) -> tuple[BandResponse, Array]:
    """Return the compressed `signal` in `band`, with a linear envelope, and the group delay."""
    # The control filter's level sets the signal filter's bandwidth, and its gain.
    _, control = gammatone.apply_filter(band.filter, band.max_bandwidth, signal, length)
    control_level = full_scale_db_spl + power_to_db(_compute_mean(control, length))
    bandwidth = _compute_bandwidth(band, loss, control_level)
    motion, power = gammatone.apply_filter(band.filter, bandwidth, signal, length)
    gain = prevent_fusion(
        db_to_amplitude(_compute_compression_gain(loss, full_scale_db_spl + power_to_db(control)))
    )
    gain = recursions.filter_folded(butter(1, 800, fs=MODEL_RATE), gain)
    level = jnp.maximum(full_scale_db_spl + power_to_db(_compute_mean(power, length)), 0)
    level = jnp.maximum(level + _compute_compression_gain(loss, control_level) - loss.inner_db, 0)
    envelope, motion = (
        recursions.unfold_signal(gain * part) for part in (safe_sqrt(power), motion)
    )
    group_delay = gammatone.compute_group_delay(band.filter, bandwidth)
    return BandResponse(envelope, motion, level), group_delay


def _apply_inner_hair_cells(
    compressed: BandResponse, loss: HearingLoss, is_valid: Array, full_scale_db_spl: Array
) -> BandResponse:
    """Convert the `compressed` envelope to dB above threshold, adapt it, and rescale the motion.

    Samples outside the mask `is_valid` become zero.
    """
    envelope, motion, level = compressed
    envelope_db = jnp.maximum(
        full_scale_db_spl - loss.inner_db + power_to_db(envelope * envelope), 0
    )
    envelope_db = prevent_fusion(jnp.where(is_valid, envelope_db, 0))
    adapted = jnp.maximum(recursions.filter_signal(_design_adaptation_filter(), envelope_db), 0)
    # As in Kates's code, motion below threshold is muted unless the envelope has decayed to zero.
    subthreshold_gain = lax.stop_gradient(EPSILON / (envelope + EPSILON))
    motion *= jnp.where(
        envelope_db > 0, adapted / jnp.where(envelope_db > 0, envelope, 1), subthreshold_gain
    )
    return BandResponse(jnp.where(is_valid, adapted, 0), jnp.where(is_valid, motion, 0), level)


def _compute_band_responses(
    band: _Band,
    signals: tuple[Folded, Folded],
    length: Array,
    full_scale_db_spl: Array,
    max_delay: Array,
) -> list[BandResponse]:
    """Return the aligned responses of `band` to both `signals`, which have `length` samples.

    `max_delay` is the maximum group delay of all bands, in samples.
    """
    (x, group_delay), (y, _) = (
        _apply_outer_hair_cells(band, signal, loss, length, full_scale_db_spl)
        for signal, loss in zip(signals, band.losses, strict=True)
    )
    # y is aligned with x, and every band is delayed to the same `max_delay`. Kates's code
    # delays last, which is equivalent because the inner hair cells are time-invariant.
    delay = max_delay - group_delay

    def align_pair(x: Array, y: Array) -> tuple[Array, Array]:
        advance = checkpoint_name(find_best_delay(x, y, _MAX_LAG), _DELAY_CHECKPOINT) - delay
        x = shift_signal(x, -delay, _MAX_GROUP_DELAY)
        return x, shift_signal(y, advance, _MAX_LAG + _MAX_GROUP_DELAY)

    envelopes, motions = align_pair(x.envelope, y.envelope), align_pair(x.motion, y.motion)
    aligned = map(BandResponse, envelopes, motions, (x.level, y.level))
    times = jnp.arange(x.envelope.size, dtype=jnp.int32)
    is_valid = (times >= delay) & (times < length)
    return [
        _apply_inner_hair_cells(compressed, loss, is_valid, full_scale_db_spl)
        for compressed, loss in zip(aligned, band.losses, strict=True)
    ]


def summarize_bands(
    signals: tuple[Array, Array],
    levels: tuple[Array, Array],
    length: Array,
    full_scale_db_spl: Array,
    summarize: Callable[[BandResponse, BandResponse, Any], Any],
) -> Any:
    """Return `summarize(x, y, band_index)` for each band's responses to `signals`, stacked.

    `levels` has an audiogram in dB HL for each signal. Only the summaries are stored: the bands
    run sequentially, and are recomputed in the backward pass.
    """
    max_bandwidth = _compute_hearing_loss(
        jnp.full(len(FREQUENCIES), 100, signals[0].dtype)
    ).bandwidth
    losses = _compute_hearing_loss(levels[0]), _compute_hearing_loss(levels[1])

    def map_bands(batch_size: int | None) -> Any:
        folded = recursions.fold_signal(signals[0]), recursions.fold_signal(signals[1])
        filters = gammatone.build_filters(folded[0])
        bands = _Band(filters, max_bandwidth, losses, np.arange(BAND_COUNT, dtype=np.int32))

        def compute_group_delay(band: _Band) -> Array:
            return _apply_outer_hair_cells(
                band, folded[0], band.losses[0], length, full_scale_db_spl
            )[1]

        lowest_bands = jax.tree.map(lambda leaf: leaf[:_DELAY_SEARCH_BANDS], bands)
        max_delay = lax.map(compute_group_delay, lowest_bands, batch_size=batch_size).max()

        policy = jax.checkpoint_policies.save_only_these_names(_DELAY_CHECKPOINT)

        @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
        def summarize_band(band: _Band) -> Any:
            x, y = _compute_band_responses(band, folded, length, full_scale_db_spl, max_delay)
            return summarize(x, y, band.band_index)

        return lax.map(summarize_band, bands, batch_size=batch_size)

    return select_by_platform(
        cpu=lambda: map_bands(None), default=lambda: map_bands(_ACCELERATOR_BATCH_SIZE)
    )
