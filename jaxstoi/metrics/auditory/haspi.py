"""HASPI version 2 (Kates and Arehart 2021), matching pyclarity's scores."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.frames import find_kept_frames
from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.platforms import prevent_fusion
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import Request, Setup
from jaxstoi.io import weights
from jaxstoi.metrics.auditory import listeners, model
from jaxstoi.metrics.auditory.audiogram import Audiogram
from jaxstoi.metrics.auditory.model import CEPSTRAL_BASIS, AuditoryParams, CochleaInput
from jaxstoi.metrics.registry import FULL_SCALE_DB_SPL

_DECIMATION, _TAP_COUNT, _ROW_LENGTH = 9, 52, 72  # of the envelopes' low-pass at 320 Hz
_NOMINAL_RATE = 2560  # Hz; the modulation filters assume it for the decimated envelopes
_MODULATION_HZ = np.array([2, 6, 10, 16, 25, 40, 64, 100, 160, 256])
_DITHER_DB = 0.1
_IDENTITY_OUTPUT = 0.9508  # of the networks, when `degraded` equals `reference`


def _decimate_envelope(envelope: Array) -> Array:
    """Low-pass filter `envelope`, of shape (time,), and return every ninth sample."""
    window = np.hanning(_TAP_COUNT + 2)  # its ends are zero
    centers = np.arange(0, _ROW_LENGTH, _DECIMATION) + _TAP_COUNT // 2 + 1
    tap_indices = centers - np.arange(-_ROW_LENGTH, 2 * _ROW_LENGTH)[:, None]
    matrix = np.hstack(np.split(window.take(tap_indices, mode="clip") / window.sum(), 3))
    terms = prevent_fusion(matmul(envelope.reshape(-1, _ROW_LENGTH), matrix.astype(envelope.dtype)))
    previous, current, following = jnp.split(jnp.pad(terms, ((1, 1), (0, 0))), 3, 1)
    return (previous[:-2] + current[1:-1] + following[2:]).ravel()


@functools.cache
def _design_modulation_filters() -> Float[np.ndarray, "10 taps"]:
    """Return the taps. Demodulation, smoothing and remodulation equal a window times a cosine."""
    halves = np.floor(np.minimum(0.24 * 10 / _MODULATION_HZ, 0.24) * _NOMINAL_RATE / 2).astype(int)
    windows = np.array([np.pad(np.hanning(2 * half + 1), halves[0] - half) for half in halves])
    times = np.arange(-halves[0], halves[0] + 1) / _NOMINAL_RATE
    carriers = 2 * np.cos(2 * np.pi * _MODULATION_HZ[:, None] * times)
    carriers[0] = 1
    return carriers * windows / windows.sum(1, keepdims=True)


def _apply_modulation_filters(cepstra: Float[Array, "5 frames"]) -> Float[Array, "10 5 frames"]:
    """Return `cepstra` filtered into each of the ten modulation bands."""
    filters, frame_count = _design_modulation_filters().astype(cepstra.dtype), cepstra.shape[-1]
    fft_size = scipy.fft.next_fast_len(frame_count + filters.shape[-1], real=True)
    spectra = jnp.fft.rfft(filters, fft_size)[:, None] * jnp.fft.rfft(cepstra, fft_size)[None]
    return jnp.fft.irfft(spectra, fft_size)[..., filters.shape[-1] // 2 :][..., :frame_count]


@functools.cache
def _load_networks() -> dict[str, np.ndarray]:
    """Return the weights of Kates's ten networks. The first row of each layer is its bias."""
    return weights.load_weights(Path(__file__).parents[2] / "assets" / "haspi.safetensors", "haspi")


def _predict_intelligibility(correlations: Float[Array, "10"]) -> Array:
    """Return the networks' mean output for the modulation bands' cepstral `correlations`."""
    hidden, output = (
        _load_networks()[name].astype(correlations.dtype) for name in ("hidden", "output")
    )
    activations = jax.nn.sigmoid(
        hidden[:, 0] + (hidden[:, 1:] * correlations[None, :, None]).sum(1)
    )
    return (
        jax.nn.sigmoid(output[:, 0] + (output[:, 1:] * activations).sum(1)).mean()
        / _IDENTITY_OUTPUT
    )


def _compute_haspi(inputs: CochleaInput, settings: AuditoryParams) -> tuple[Array, Array]:
    """Return the HASPI of `inputs`, and whether the reference has at least two audible frames."""
    envelopes = inputs.summarize_bands(
        lambda x, y, _: (_decimate_envelope(x.envelope), _decimate_envelope(y.envelope))
    )
    frame_indices = jnp.arange(inputs.size // _DECIMATION, dtype=jnp.int32)
    is_kept = model.is_audible(envelopes[0]) & (frame_indices * _DECIMATION < inputs.length)
    kept_indices, kept_count = find_kept_frames(is_kept)
    is_valid = frame_indices < kept_count
    get_noise = model.make_noise_source(
        settings, len(CEPSTRAL_BASIS) * frame_indices.size, inputs.dtype
    )
    # Dither in every band is, in the cepstra, noise with this covariance.
    mixing = _DITHER_DB * np.linalg.cholesky(CEPSTRAL_BASIS @ CEPSTRAL_BASIS.T)
    filtered = []
    for channel, bands in zip((0, 32), envelopes, strict=True):
        cepstra = prevent_fusion(matmul(CEPSTRAL_BASIS.astype(inputs.dtype), bands))[
            :, kept_indices
        ]
        dither = get_noise(channel).reshape(frame_indices.size, -1).T
        cepstra += matmul(mixing.astype(inputs.dtype), dither)
        cepstra = jnp.where(is_valid[None], cepstra, 0)
        mean = cepstra.sum(1, keepdims=True) / jnp.maximum(kept_count, 1).astype(inputs.dtype)
        filtered.append(_apply_modulation_filters(jnp.where(is_valid[None], cepstra - mean, 0)))
    x, y = filtered
    correlations = model.compute_absolute_correlation(x, y, is_valid).mean(1)
    return _predict_intelligibility(correlations), kept_count > 1


_MEASURE = model.build_auditory_measure("haspi", _compute_haspi, is_aided=False)


def configure(request: Request) -> Setup:
    """Return the setup for the options and columns of `request`."""
    return listeners.build_setup(_MEASURE, request.options, request.columns)


def haspi(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    audiogram: Audiogram | str | None = None,
    lengths: ArrayLike | None = None,
    full_scale_db_spl: float | Array = FULL_SCALE_DB_SPL,
    key: Array | None = None,
    noise: bool = True,
) -> Any:
    """Return the hearing-aid speech perception index: the predicted share of correct sentences.

    It compares what the listener hears of `degraded` with what a normal ear hears of the reference.
    The absolute levels of both signals matter. Each ear is a separate item.

    Args:
        reference: Clean speech without amplification, of shape (..., time).
        degraded: The signal at the listener's ear, of shape (..., time). It may be delayed.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        audiogram: The listener's, or the name of a standard one. By default, normal hearing.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        full_scale_db_spl: The sound level in dB SPL of a signal whose RMS is 1.
        key: A JAX random key that selects the model's internal noise.
        noise: Whether to add that noise.

    Returns:
        One score from 0 to about 1 for each item. It is NaN for an item of under 0.5 s, one whose
        reference cannot be heard, or one that holds NaN or infinity. An item may last up to 120 s.

    Raises:
        ValueError: If a shape, `sample_rate`, `lengths`, `audiogram` or `full_scale_db_spl` is
            invalid, or the time axis is shorter than 0.5 s or longer than 120 s.
        TypeError: If `key` is not a JAX random key.

    Example:
        >>> import numpy as np
        >>> sound = 0.02 * np.random.default_rng(0).normal(size=20000)
        >>> normal, severe = (haspi(sound, sound, 16000, audiogram=a) for a in (None, "N6"))
        >>> bool(normal > 0.9 > 0.1 > severe)
        True
    """
    arguments = listeners.build_array_arguments(audiogram, full_scale_db_spl, key, noise)
    signals = {"reference": reference, "degraded": degraded}
    return score_arrays(_MEASURE, signals, sample_rate, lengths, *arguments).values["haspi"]


def haspi_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    audiogram: Audiogram | str | None = None,
    lengths: ArrayLike | None = None,
    full_scale_db_spl: float | Array = FULL_SCALE_DB_SPL,
    key: Array | None = None,
    noise: bool = True,
    reduction: str = "mean",
) -> Array:
    """Return one minus the mean of `haspi`. Unscorable items are treated as in `stoi_loss`.

    The alignments, the frame selection and inaudible sound have no gradient.

    Args:
        reference: Clean speech without amplification, of shape (..., time).
        degraded: The signal at the listener's ear, of shape (..., time).
        sample_rate: Of both signals, in Hz. Static under `jit`.
        audiogram: As in `haspi`, as are `lengths`, `full_scale_db_spl`, `key` and `noise`.
        reduction: "mean" or "sum" over the items, or "none" for each item's loss.

    Returns:
        A scalar, or an array of shape (...) with `reduction="none"`.

    Raises:
        ValueError: If `reduction` is unknown, or `haspi` rejects an argument.

    Example:
        >>> import numpy as np
        >>> sound = 0.02 * np.random.default_rng(0).normal(size=20000)
        >>> bool(haspi_loss(sound, sound, 16000) < 0.1)
        True
    """
    arguments = listeners.build_array_arguments(audiogram, full_scale_db_spl, key, noise)
    signals = {"reference": reference, "degraded": degraded}
    return compute_array_loss(_MEASURE, reduction, signals, sample_rate, lengths, *arguments)
