"""NI-STOI's model of clean speech: the principal components of its modulation spectra (eq. 5)."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, cast

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.envelopes import BAND_COUNT
from jaxstoi.dsp.modulation import BIN_COUNT, FOLD, compute_normalized_spectra
from jaxstoi.dsp.segments import SEGMENT_FRAMES
from jaxstoi.engine import inputs
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.threads import thread_map
from jaxstoi.engine.validation import validate_sample_rate
from jaxstoi.io import weights
from jaxstoi.metrics.stoi.blockwise import BlockwiseRecording
from jaxstoi.metrics.stoi.front_end import FrontEnd, MapShape

DEFAULT_PATH = Path(__file__).parents[2] / "assets" / "speech_model.safetensors"
_MAX_COMPONENTS = BAND_COUNT * SEGMENT_FRAMES
_BLOCK_FRAMES = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SpeechModel:
    """A pytree of the K leading eigenvectors of eq. 5, by band and modulation bin."""

    kind: ClassVar[str] = "speech_model"
    components: Float[Any, "k 15 30"]
    eigenvalues: Float[Any, "450"]  # all of them, largest first

    @staticmethod
    @functools.cache
    def default() -> "SpeechModel":
        """Return the packaged model: K = 1, from 64 minutes of read English by 250 talkers."""
        model = SpeechModel.load(DEFAULT_PATH)
        model.components.flags.writeable = model.eigenvalues.flags.writeable = False
        return model

    @classmethod
    def fit(
        cls, signals: Iterable[ArrayLike], sample_rate: float, components: int = 1
    ) -> "SpeechModel":
        """Fit a model on clean speech, with only a few signals in memory at a time.

        Args:
            signals: 1-D arrays of any lengths, from a list or a generator. One with less than 0.41
                s of speech is ignored.
            sample_rate: Of all signals, in Hz.
            components: K, from 1 to 450. The paper finds 1 best.

        Returns:
            A model whose `components` have shape (K, 15, 30).

        Raises:
            ValueError: If `components` or `sample_rate` is out of range, a signal is not 1-D or not
                finite, or no signal has enough speech.

        Example:
            >>> import numpy as np
            >>> signals = np.random.default_rng(0).normal(size=(2, 16000))
            >>> SpeechModel.fit(signals, 16000, components=3).components.shape
            (3, 15, 30)
        """
        rate = validate_sample_rate(sample_rate)
        if getattr(signals, "ndim", None) == 1:
            signals = [cast(ArrayLike, signals)]

        def iterate_named_signals() -> Iterator[tuple[str, Audio]]:
            for index, values in enumerate(signals):
                name = f"signal {index}"
                # Copied, because a generator may overwrite the array while it is queued.
                yield name, Audio.from_array(inputs.convert_to_mono(values, name).copy(), rate)

        return fit_signals(iterate_named_signals(), components)

    @classmethod
    def load(cls, path: weights.StrPath) -> "SpeechModel":
        """Read the model that `save` or `jaxstoi fit-model` wrote to `path`.

        Raises:
            ValueError: If the file is not a speech model with finite components of the right shape.
        """
        arrays = weights.load_weights(path, cls.kind)
        if (
            arrays.keys() != {"components", "eigenvalues"}
            or arrays["components"].shape[1:] != (BAND_COUNT, SEGMENT_FRAMES)
            or not arrays["components"].any()
            or not np.isfinite(arrays["components"]).all()
        ):
            raise ValueError(f"{path} does not contain finite components of shape (K, 15, 30)")
        return cls(**arrays)

    def save(self, path: weights.StrPath) -> None:
        """Write the model to `path` as a safetensors file."""
        weights.save_weights(path, self.kind, vars(self))


def _compute_vectors(front_end: FrontEnd, params: None) -> Float[Array, "225 segments"]:
    """Return eq. 4's vectors, folded, for the block in `front_end`."""
    spectra = compute_normalized_spectra(front_end("degraded").degraded_envelopes)
    return spectra.swapaxes(0, 1).reshape(BAND_COUNT * BIN_COUNT, -1)


def _sum_outer_products(named_signal: tuple[str, Audio]) -> tuple[np.ndarray, int]:
    """Return the sum in eq. 5 over `named_signal`, in float64, and its number of terms."""
    name, signal = named_signal
    moments, count = np.zeros((BAND_COUNT * BIN_COUNT, BAND_COUNT * BIN_COUNT)), 0
    with BlockwiseRecording({"degraded": signal}, _BLOCK_FRAMES) as recording:
        if not np.isfinite(recording.peaks["degraded"]):
            raise ValueError(f"{name} holds NaN or infinity")
        kept_indices = recording.find_active_frames("degraded")
        for get_columns, vectors in recording.map_blocks(
            _compute_vectors, kept_indices, "degraded", None
        ):
            valid_vectors = vectors[:, get_columns(MapShape())].astype(np.float64)
            moments, count = (
                moments + valid_vectors @ valid_vectors.T,
                count + valid_vectors.shape[1],
            )
    return moments, count


def fit_signals(signals: Iterable[tuple[str, Audio]], components: int) -> SpeechModel:
    """Fit a model on `(name, audio)` `signals` of any rates. The names are for error messages."""
    if not (isinstance(components, numbers.Integral) and 1 <= components <= _MAX_COMPONENTS):
        raise ValueError(
            f"components must be an integer from 1 to {_MAX_COMPONENTS}; got {components!r}"
        )
    moments, count = np.zeros((BAND_COUNT * BIN_COUNT, BAND_COUNT * BIN_COUNT)), 0
    for signal_moments, term_count in thread_map(_sum_outer_products, signals):
        moments, count = moments + signal_moments, count + term_count
    if not moments.any():
        raise ValueError("nothing to fit on: no item of signals has 0.41 s of speech")

    unfold = np.kron(np.eye(BAND_COUNT), FOLD)
    eigenvalues, eigenvectors = np.linalg.eigh(unfold @ (moments / count) @ unfold.T)
    leading = eigenvectors.T[::-1][:components]
    # An eigenvector's sign is arbitrary: make its largest entry positive.
    largest = np.take_along_axis(leading, np.abs(leading).argmax(1)[:, None], 1)
    oriented = (leading * np.sign(largest)).reshape(-1, BAND_COUNT, SEGMENT_FRAMES)
    return SpeechModel(oriented, np.maximum(eigenvalues[::-1], 0))
