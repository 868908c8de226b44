"""NI-STOI (Andersen, de Haan, Tan and Jensen 2017). Equation numbers are the paper's."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.modulation import FOLD, compute_magnitudes, sum_weighted_magnitudes
from jaxstoi.dsp.numerics import compute_inverse_norm, divide_by_peak, matmul
from jaxstoi.dsp.segments import SEGMENT_FRAMES, compute_moments
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import Role
from jaxstoi.engine.validation import validate_model_type
from jaxstoi.metrics.options import validate_key, validate_level
from jaxstoi.metrics.registry import FULL_SCALE_DB_SPL
from jaxstoi.metrics.stoi.front_end import ActiveSpeechFrames, FrontEnd, MetricMean, StoiMetric
from jaxstoi.metrics.stoi.scorer import Scorer, score_or_map
from jaxstoi.metrics.stoi.speech_model import SpeechModel
from jaxstoi.metrics.stoi.threshold_noise import build_noise_reader


class NiStoiParams(NamedTuple):
    """NI-STOI's settings as a pytree, so that changing a value causes no recompilation."""

    components: Float[Array | np.ndarray, "k 15 30"]
    full_scale_db_spl: np.float64 | Array | None
    key: Array | np.ndarray | None


def build_ni_stoi_params(
    model: SpeechModel | None,
    full_scale_db_spl: float | Array | None,
    key: Array | np.ndarray | None,
) -> dict[str, NiStoiParams]:
    """Validate the arguments, and return them as `params`. A `model` of None is the default one."""
    model = SpeechModel.default() if model is None else validate_model_type(model, SpeechModel)
    components = model.components
    if isinstance(components, np.ndarray):
        # A copy: JAX remembers an array's dtype by identity, and fails when x64 is then switched.
        components = components.astype(jax.dtypes.canonicalize_dtype(components.dtype))
    return {
        "listener": NiStoiParams(components, validate_level(full_scale_db_spl), validate_key(key))
    }


def _compute_noisy_envelopes(
    speech: ActiveSpeechFrames, params: NiStoiParams
) -> Float[Array, "15 frames"]:
    """Return the degraded envelopes of `speech`, with noise at the threshold of hearing added."""
    if params.full_scale_db_spl is None:
        return speech.degraded_envelopes
    peak = speech.peaks["degraded"]
    zero_db_spl = 10 ** (-jnp.asarray(params.full_scale_db_spl, peak.dtype) / 20)
    level = lax.stop_gradient(jnp.maximum(peak, zero_db_spl))

    read_noise = build_noise_reader(params.key, peak.dtype)

    def add_noise(halves: Array, first_row: Array | int) -> Array:
        return divide_by_peak(halves + zero_db_spl * read_noise(first_row, len(halves)), level)

    return speech.compute_envelopes("degraded", add_noise)


def _compute_ni_stoi(activity_role: Role, front_end: FrontEnd, params: NiStoiParams) -> MetricMean:
    speech = front_end(activity_role)  # resample to 10 kHz, and remove silent frames
    envelopes = _compute_noisy_envelopes(speech, params)  # eq. 1

    def correlate_segments(envelopes: Float[Array, "15 frames"]) -> Float[Array, "15 segments"]:
        moments = compute_moments(envelopes)  # eq. 2
        gains = compute_inverse_norm(moments.energy)  # eqs. 3 and 4 are the magnitudes times these
        components = jnp.asarray(params.components, envelopes.dtype)
        model = matmul(components, FOLD.astype(envelopes.dtype)).swapaxes(1, 2)
        # Eq. 6: the clean magnitudes are estimated by projection on the speech model.
        if len(model) == 1:
            # The projection is a multiple of the one component, and a cosine needs only its sign.
            estimate, products = model[0, :, :, None], sum_weighted_magnitudes(envelopes, model[0])
            products *= jnp.sign(matmul(np.ones((1, len(gains)), gains.dtype), products * gains))
        else:
            basis, spectra = model.reshape(len(model), -1), compute_magnitudes(envelopes)
            weights = matmul(basis, (spectra * gains[None]).reshape(basis.shape[1], -1))
            estimate = matmul(basis.T, weights).reshape(spectra.shape)
            products = (spectra * estimate).sum(0)
        # Eq. 7. The estimate has the degraded segment's phase and no mean, so by Parseval the
        # correlation of the two envelopes is the cosine between their magnitude spectra.
        scale = moments.compute_inverse_centered_norm() * SEGMENT_FRAMES**-0.5
        return products * scale * compute_inverse_norm(jnp.square(estimate).sum(0))

    return speech.average_correlations(speech.map_segments(correlate_segments, envelopes))  # eq. 8


NI_STOI, NI_STOI_REFVAD = (
    StoiMetric(name, activity_role, functools.partial(_compute_ni_stoi, activity_role), "listener")
    for name, activity_role in [("ni_stoi", "degraded"), ("ni_stoi_refvad", "reference")]
)


def ni_stoi(
    degraded: ArrayLike,
    sample_rate: float,
    *,
    reference: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    model: SpeechModel | None = None,
    full_scale_db_spl: float | Array | None = FULL_SCALE_DB_SPL,
    key: Array | np.ndarray | None = None,
    return_map: bool = False,
) -> Any:
    """Compute non-intrusive STOI: the similarity of the modulations of `degraded` to speech.

    The scale runs from about 0.71 (steady noise alone) to 0.92 (clean speech). Babble or a
    competing talker also scores high, and without a reference muted speech is not detected.

    Args:
        degraded: Speech of shape (..., time), at its actual level: it is never normalised.
        sample_rate: In Hz. Static under `jit`.
        reference: Clean speech, used only to detect silent frames, as in the paper. If None, they
            are detected in `degraded`.
        lengths: The number of valid samples in each item. Later samples are ignored.
        model: The clean-speech model. The default is `SpeechModel.default()`.
        full_scale_db_spl: The level in dB SPL of a signal whose RMS is 1. It sets the level of the
            noise that models the threshold of hearing. None disables that noise.
        key: A JAX random key that selects another offset into the noise, the same for all items.
        return_map: Return a `ScoreMap`, with the correlation in each band and segment.

    Returns:
        Scores of shape (...). A score is NaN if the item has less than 0.41 s of speech, or
        contains NaN or infinity.

    Raises:
        TypeError: If `model` is not a `SpeechModel`, `key` is not a random key, a signal has no
            audio dtype, or `sample_rate` is traced.
        ValueError: If a shape, `sample_rate`, `lengths` or `full_scale_db_spl` is invalid.

    Example:
        >>> import numpy as np
        >>> noise = np.random.default_rng(0).normal(scale=0.05, size=160000)
        >>> round(float(ni_stoi(noise, 16000)), 1)
        0.7
    """
    metric = NI_STOI if reference is None else NI_STOI_REFVAD
    signals = {"reference": reference, "degraded": degraded}
    params = build_ni_stoi_params(model, full_scale_db_spl, key)
    return score_or_map(metric, return_map, signals, sample_rate, lengths, params)


def ni_stoi_loss(
    degraded: ArrayLike,
    sample_rate: float,
    *,
    reference: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    model: SpeechModel | None = None,
    full_scale_db_spl: float | Array | None = FULL_SCALE_DB_SPL,
    key: Array | np.ndarray | None = None,
    reduction: str = "mean",
) -> Array:
    """Compute one minus the mean of `ni_stoi`.

    Used alone, it can be minimised by muting or by modulating noise. Combine it with a loss that
    constrains the output to a reference or to the input.

    Args:
        degraded: Speech of shape (..., time), at its actual level.
        sample_rate: In Hz. Static under `jit`.
        reference: As in `ni_stoi`. If None, an item that is long enough but has too little speech
            counts as score 0.
        lengths: The number of valid samples in each item.
        model: As in `ni_stoi`.
        full_scale_db_spl: As in `ni_stoi`.
        key: As in `ni_stoi`.
        reduction: As in `stoi_loss`.

    Returns:
        A scalar, or shape (...) with `reduction="none"`. Other items without a score are treated as
        in `stoi_loss`.

    Raises:
        TypeError: As in `ni_stoi`.
        ValueError: As in `ni_stoi` and `stoi_loss`.

    Example:
        >>> import numpy as np
        >>> noise = np.random.default_rng(0).normal(scale=0.05, size=160000)
        >>> round(float(ni_stoi_loss(noise, 16000)), 1)
        0.3
    """
    measure = Scorer((NI_STOI if reference is None else NI_STOI_REFVAD,)).get_measure()
    signals = {"reference": reference, "degraded": degraded}
    params = build_ni_stoi_params(model, full_scale_db_spl, key)
    return compute_array_loss(measure, reduction, signals, sample_rate, lengths, params)
