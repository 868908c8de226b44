"""One pair of signals through each implementation, keeping the result of every stage.

Each implementation selects speech frames, but continues with those that NumPy selects in float64:
a difference of one frame would mask the rounding errors of all later stages.

Under XLA the signals and the frame indices are padded, so that all pairs of one sample rate share
a program. The padding is excluded from every mean, and is removed from every result.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from array_api_compat import array_namespace

from jaxstoi.dsp import numerics
from jaxstoi.dsp.modulation import FOLD, compute_normalized_spectra
from jaxstoi.dsp.numerics import compute_peak
from jaxstoi.dsp.resample import compute_resampled_length, resample_signal
from jaxstoi.engine.executables import cached_jit
from jaxstoi.metrics.stoi.front_end import remove_silence
from jaxstoi.metrics.stoi.ni_stoi import NI_STOI_REFVAD, build_ni_stoi_params
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.speech_model import SpeechModel
from jaxstoi.metrics.stoi.stoi import ESTOI, STOI
from jaxstoi.numerics import literal

SCORES = ("stoi", "estoi", "ni_stoi")
Stages = dict[str, Any]  # by name, in order
_Array = np.ndarray | jax.Array | torch.Tensor


class Pair(NamedTuple):
    """Signals whose values float32 holds exactly, and the speech frames selected in float64."""

    reference: np.ndarray
    degraded: np.ndarray
    sample_rate: int
    kept_indices: list[int]
    padded_seconds: float  # the largest duration among the compared pairs
    padded_kept_count: int  # the largest `len(kept_indices)` among them

    def pad_signal(self, signal: np.ndarray, sample_rate: int) -> np.ndarray:
        """Return `signal` followed by zeros up to `padded_seconds`."""
        return np.pad(signal, (0, math.ceil(self.padded_seconds * sample_rate) - signal.size))


def _compute_literal_stages(
    reference: _Array,
    degraded: _Array,
    sample_rate: int,
    kept_indices: list[int],
    product: literal.Product,
    mean: Callable[..., _Array],
) -> Stages:
    """Evaluate the literal equations. `mean` reduces correlations of shape (segments, columns)."""
    xp = array_namespace(degraded)
    x, y = (literal.resample(signal, sample_rate, product) for signal in (reference, degraded))
    envelopes = [
        literal.compute_envelopes(literal.remove_silence(s, kept_indices), product) for s in (x, y)
    ]
    segments = [literal.compute_segments(e) for e in envelopes]
    components = SpeechModel.default().components
    return {
        "resampling": y,
        "kept frames": x,  # `_select_frames` converts it later: the indices have no fixed shape
        "envelopes": envelopes[1],
        "modulation spectra": xp.abs(literal.compute_modulation_spectra(segments[1])),
        "stoi": mean(literal.compute_clipped_correlations(*segments)),
        "estoi": mean(literal.compute_spectral_correlations(*segments)),
        "ni_stoi": mean(literal.compute_model_correlations(segments[1], components, product)),
    }


def _select_frames(stages: Stages) -> Stages:
    """Return `stages` with the signal under "kept frames" replaced by its speech frame indices."""
    return stages | {
        "kept frames": np.array(literal.find_speech_frames(stages["kept frames"]), int)
    }


def run_numpy(pair: Pair) -> Stages:
    """Return the expected stages of `pair`: the literal equations in float64."""
    return _select_frames(
        _compute_literal_stages(
            pair.reference,
            pair.degraded,
            pair.sample_rate,
            pair.kept_indices,
            operator.matmul,
            np.mean,
        )
    )


def _multiply_in_bfloat16(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` as a bfloat16 matrix unit does. The products are exact in float32."""
    return left.bfloat16().float() @ right.bfloat16().float()


@contextlib.contextmanager
def use_torch_precision(precision: str) -> Iterator[literal.Product]:
    """Set PyTorch's global `precision` and enable gradients. Yields the matrix product to use."""
    backends: Any = torch.backends
    settings = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
    ]
    saved_values = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        with torch.enable_grad():
            yield _multiply_in_bfloat16 if precision == "bfloat16" else operator.matmul
    finally:
        for setting, value in zip(settings, saved_values, strict=True):
            setting.fp32_precision = value


def run_pytorch(pair: Pair, precision: str, device: str) -> Stages:
    """Return the literal stages of `pair` at `precision` on `device`, with their gradients."""
    dtype = torch.float64 if precision == "float64" else torch.float32
    reference, degraded = (torch.tensor(s, dtype=dtype, device=device) for s in pair[:2])
    with use_torch_precision(precision) as product:
        stages = _select_frames(
            _compute_literal_stages(
                reference,
                degraded.requires_grad_(),
                pair.sample_rate,
                pair.kept_indices,
                product,
                torch.mean,
            )
        )
        for name in SCORES:
            (stages[f"{name} gradient"],) = torch.autograd.grad(
                stages[name], degraded, retain_graph=True
            )
    return {name: torch.as_tensor(value).numpy(force=True) for name, value in stages.items()}


@contextlib.contextmanager
def use_xla_precision(precision: str) -> Iterator[np.dtype]:
    """Trace the package's matrix products at `precision`. Yields the dtype for the inputs."""
    products = precision if precision in ("tf32", "bfloat16") else "full"
    with jax.enable_x64(precision == "float64"), numerics.precision(products):
        yield np.dtype(np.float64 if precision == "float64" else np.float32)


class _PaddedPair(NamedTuple):
    """The traced arguments of a program."""

    reference: Any
    degraded: Any
    kept_indices: Any
    sample_count: Any  # of each signal, without padding
    kept_count: Any  # of `kept_indices`, without padding


_TracedStages = Callable[[_PaddedPair, int], Stages]  # of the pair and its sample rate


def _compute_with_gradients(
    function: _TracedStages, pair: _PaddedPair, sample_rate: int, precision: str
) -> Stages:
    """Return the stages of `function` on `pair` at `precision`, and its scores' gradients."""

    def compute_scores(degraded: jax.Array) -> tuple[Stages, Stages]:
        stages = function(pair._replace(degraded=degraded), sample_rate)
        return {f"{name} gradient": stages[name] for name in SCORES}, stages

    with use_xla_precision(precision):  # `cached_jit` traces outside its caller's contexts
        gradients, stages = jax.jacrev(compute_scores, has_aux=True)(pair.degraded)
    return stages | gradients


# The literal equations get XLA's default options, and the tuned steps those of the package.
_run_literal_program = jax.jit(_compute_with_gradients, static_argnums=(0, 2, 3))
_run_tuned_program = cached_jit("function", "sample_rate", "precision")(_compute_with_gradients)


def _run_padded(
    run_program: Callable[..., Stages], function: _TracedStages, pair: Pair, precision: str
) -> Stages:
    """Call `run_program` with `function` and the padded `pair`, and unpad the common stages."""
    sample_count, kept_count = pair.degraded.size, len(pair.kept_indices)
    # Repeating the frames keeps the padded segments as well-conditioned as the real ones.
    kept_indices = np.resize(pair.kept_indices, pair.padded_kept_count).astype(np.int32)
    with use_xla_precision(precision) as dtype:
        x, y = (pair.pad_signal(signal, pair.sample_rate).astype(dtype) for signal in pair[:2])
        padded = _PaddedPair(x, y, kept_indices, np.int32(sample_count), np.int32(kept_count))
        stages = jax.device_get(run_program(function, padded, pair.sample_rate, precision))
    slices = {
        "resampling": np.s_[: compute_resampled_length(sample_count, pair.sample_rate)],
        "envelopes": np.s_[:, : kept_count - 1],
        "modulation spectra": np.s_[: kept_count - literal.SEGMENT],
        **{f"{name} gradient": np.s_[:sample_count] for name in SCORES},
    }
    return stages | {name: stages[name][index] for name, index in slices.items()}


def _trace_literal_stages(pair: _PaddedPair, sample_rate: int) -> Stages:
    """Return the literal stages of `pair`, with padded segments excluded from the means."""
    is_real_segment = jnp.arange(literal.SEGMENT, pair.kept_indices.size) < pair.kept_count
    mean = functools.partial(jnp.mean, where=is_real_segment[:, None])
    return _compute_literal_stages(
        pair.reference, pair.degraded, sample_rate, pair.kept_indices, numerics.matmul, mean
    )


def run_literal_xla(pair: Pair, precision: str) -> Stages:
    """Return the stages of `pair` from the literal equations, compiled at `precision`."""
    stages = _run_padded(_run_literal_program, _trace_literal_stages, pair, precision)
    return _select_frames(
        stages | {"kept frames": stages["kept frames"][: stages["resampling"].size]}
    )


def _trace_tuned_stages(pair: _PaddedPair, sample_rate: int) -> Stages:
    """Return the tuned stages of `pair`. The selected frame indices are padded with -1."""
    signals: dict[Any, Any] = {"reference": pair.reference, "degraded": pair.degraded}
    resampled = {role: resample_signal(signal, sample_rate) for role, signal in signals.items()}
    peaks = {role: compute_peak(signal) for role, signal in resampled.items()}
    detected = remove_silence(resampled, peaks, pair.sample_count, sample_rate)("reference")
    speech = dataclasses.replace(
        detected, kept_indices=pair.kept_indices, frame_count=pair.kept_count
    )
    scorer = Scorer((STOI, ESTOI, NI_STOI_REFVAD._replace(name="ni_stoi")))
    return {
        "resampling": resampled["degraded"],
        "kept frames": jnp.where(
            jnp.arange(detected.kept_indices.size) < detected.frame_count, detected.kept_indices, -1
        ),
        "envelopes": speech.degraded_envelopes * peaks["degraded"],
        "modulation spectra": compute_normalized_spectra(speech.degraded_envelopes).T,
        **scorer.score_item(
            lambda activity_role, use_sustained_level=False: speech,
            build_ni_stoi_params(None, None, None),
        ).values,
    }


def run_tuned_xla(pair: Pair, precision: str) -> Stages:
    """Return the stages of `pair` from the public functions' code, compiled at `precision`."""
    stages = _run_padded(_run_tuned_program, _trace_tuned_stages, pair, precision)
    kept_indices, folded = stages["kept frames"], stages["modulation spectra"]
    return stages | {
        "kept frames": kept_indices[kept_indices >= 0],
        "modulation spectra": folded @ FOLD.T,
    }
