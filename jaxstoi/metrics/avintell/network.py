"""The AVIntell network (Hussain et al. 2025), and its files."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxstoi.engine import devices
from jaxstoi.engine.measure import Role
from jaxstoi.io import weights
from jaxstoi.metrics.avintell import spectrogram
from jaxstoi.metrics.avintell.config import MOSA, PRESETS, WHISPER_PRESETS, NetworkConfig
from jaxstoi.metrics.avintell.covariates import Covariate
from jaxstoi.metrics.avintell.layers import LSTM, Dense, Tower
from jaxstoi.metrics.avintell.mosa import Attention, SincFilters
from jaxstoi.metrics.avintell.summary import Standardization, summarize_spans
from jaxstoi.metrics.whisper import published
from jaxstoi.metrics.whisper.encoder import DEFAULT_SOURCE, EncoderName

DEFAULT_PATH = Path(__file__).parents[2] / "assets" / "avintell.safetensors"
TOWER_WIDTH, UNIT_COUNT = 512, 128
_DROPOUT_RATE = 0.3
# Beside hundreds of other inputs, a covariate would be learnt only after the audio is memorised.
COVARIATE_GAIN = 32


class AVIntell(nnx.Module):
    """Two convolutional towers, a BiLSTM and two dense layers. `jaxstoi.avintell` scores with it.

    Args:
        preset: `paper` pads or crops to 6 s and scales linear magnitudes to 0..1. `default` takes
            log magnitudes of any length, masks padding, also gives the dense layers a summary of
            about 6 s, and ends each frame in a sigmoid. `whisper` adds Whisper's features to that
            summary. `mosa-net-plus` is the reference-free network of Zezario et al. (2024).
        reference: Whether there is a second tower, for the clean signal. By default there is,
            except in `mosa-net-plus`.
        convolutions: The number in each stage of a tower, from 1 (the paper) to 3 (InQSS).
        covariates: Further inputs of the first dense layer.
        shapes: Whether the summary includes the correlation of the signals' spectral shapes.
        encoder: For the last two presets, a source as for `WhisperEncoder.load`. The default is
            whisper-base. The model names its encoder, and does not contain it.
        rngs: The random state for the initial weights.

    Raises:
        ValueError: If `preset` or `convolutions` is invalid, or the preset does not support
            `reference` or `encoder`.

    Example:
        >>> AVIntell("paper").get_arrays()["output.kernel"].shape
        (128, 1)
    """

    kind: ClassVar[str] = "avintell"

    def __init__(
        self,
        preset: str = "default",
        *,
        reference: bool | None = None,
        convolutions: int = 1,
        covariates: Sequence[Covariate] = (),
        shapes: bool = True,
        encoder: weights.StrPath | EncoderName | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if preset not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {preset!r}")
        if convolutions not in (1, 2, 3):
            raise ValueError(f"convolutions must be 1, 2 or 3; got {convolutions!r}")
        if reference and preset == MOSA:
            raise ValueError(
                f"the preset {MOSA} takes no reference; got reference={reference!r}. Omit it, or "
                "choose the preset whisper"
            )
        if encoder is not None and preset not in WHISPER_PRESETS:
            raise ValueError(
                f"the preset {preset} has no encoder; got encoder={str(encoder)!r}. Choose the "
                f"preset {' or '.join(WHISPER_PRESETS)}"
            )
        encoder_name = (
            EncoderName.from_source(encoder or DEFAULT_SOURCE)
            if preset in WHISPER_PRESETS
            else None
        )
        reference = preset != MOSA if reference is None else bool(reference)
        has_summary, is_mosa = preset in ("default", "whisper"), preset == MOSA
        shapes = bool(shapes) and reference and has_summary
        config = NetworkConfig(
            preset, reference, convolutions, tuple(covariates), shapes, encoder_name
        )
        self.config, rngs = nnx.static(config), nnx.Rngs(0) if rngs is None else rngs
        self.towers = nnx.Dict({role: Tower(convolutions, rngs) for role in config.roles})
        self.forward, self.backward = (
            LSTM(TOWER_WIDTH * len(config.roles), UNIT_COUNT, rngs) for _ in range(2)
        )
        self.summary = nnx.data(Standardization(config) if has_summary else None)
        extra_width = sum(part.width for part in (self.summary, *covariates) if part is not None)
        self.hidden = Dense(2 * UNIT_COUNT + extra_width, UNIT_COUNT, rngs)
        self.output = Dense(UNIT_COUNT, 1, rngs)
        if is_mosa:
            self.sinc, self.adapter = SincFilters(), Dense(config.feature_width, TOWER_WIDTH, rngs)
            self.attention = Attention(UNIT_COUNT, rngs)

    def _compute_streams(
        self, signals: Mapping[Role, Array], powers: list[Array], span_ids: Array, features: Array
    ) -> list[Float[Array, "rows frames width"]]:
        """Return the BiLSTM's input streams for `powers`: one, or three for MOSA-Net+."""
        is_valid = span_ids >= 0
        if self.config.preset == "paper":
            spectra = map(spectrogram.compute_scaled_magnitudes, powers)
        else:
            spectra = map(spectrogram.compute_log_magnitudes, powers)
        if self.config.preset != MOSA:
            pairs = zip(self.config.roles, spectra, strict=True)
            outputs = [self.towers[role](spectrum, is_valid) for role, spectrum in pairs]
            return [jnp.concatenate(outputs, -1)]
        stacked = jnp.concatenate([*spectra, self.sinc(signals["degraded"], span_ids)])
        convolved = self.towers["degraded"](stacked, jnp.tile(is_valid, (2, 1)))
        return [*jnp.split(convolved, 2), nnx.relu(self.adapter(features))]

    def __call__(
        self,
        signals: Mapping[Role, Float[Array, "rows frames*256"]],
        span_ids: Int[Array, "rows frames"],
        covariates: Float[Array, "rows frames width"],
        features: Float[Array, "rows frames _"],
        keys: Array | None = None,
    ) -> tuple[Float[Array, "rows frames"], Bool[Array, "rows frames"]]:
        """Return each frame's score, and a mask of the frames that contribute to the mean.

        Args:
            signals: Rows of utterances by role, at 16 kHz with an RMS of 1.
            span_ids: Equal for the frames of a span within a row, and -1 between utterances.
            covariates: The encoded covariates.
            features: Whisper's features, of width 0 for a preset without an encoder.
            keys: One random key for each row, to apply dropout.
        """
        powers, is_scored = self.config.compute_powers(signals, span_ids)
        streams = self._compute_streams(signals, powers, span_ids, features)
        # From here on time is the first axis, and the streams are concatenated as separate rows.
        inputs = jnp.concatenate([stream.swapaxes(0, 1) for stream in streams], 1)
        stream_span_ids = jnp.tile(span_ids.T, (1, len(streams)))
        states = [
            self.forward(inputs, stream_span_ids, 1),
            self.backward(inputs, stream_span_ids, -1),
        ]
        if self.summary is not None:
            summaries = summarize_spans(self.config, powers, span_ids, features)
            states.append(self.summary(summaries).swapaxes(0, 1))
        scaled_covariates = COVARIATE_GAIN * covariates.swapaxes(0, 1).astype(inputs.dtype)
        dense_inputs = jnp.concatenate(
            [*states, jnp.tile(scaled_covariates, (1, len(streams), 1))], -1
        )
        hidden = nnx.relu(self.hidden(dense_inputs))
        if keys is not None:
            shape = (len(hidden), len(streams), UNIT_COUNT)
            draw_mask = functools.partial(jax.random.bernoulli, p=1 - _DROPOUT_RATE, shape=shape)
            keep_mask = jax.vmap(draw_mask, out_axes=2)(keys).reshape(hidden.shape)
            hidden = jnp.where(keep_mask, hidden / (1 - _DROPOUT_RATE), 0)
        if self.config.preset == MOSA:
            hidden = self.attention(hidden, span_ids)
        scores = self.output(hidden)[..., 0].T.reshape(len(streams), *span_ids.shape)
        return (scores if self.config.preset == "paper" else nnx.sigmoid(scores)).mean(0), is_scored

    def get_arrays(self) -> dict[str, Any]:
        """Return the weights, by names such as `towers.degraded.layers.0.kernel`."""
        flat = nnx.to_flat_state(nnx.state(self))
        return {".".join(map(str, path)): variable.get_value() for path, variable in flat}

    @classmethod
    def from_arrays(cls, config: NetworkConfig, arrays: Mapping[str, Any]) -> "AVIntell":
        """Build a network of `config` from `arrays`, as `get_arrays` returns them."""
        graph, variable_types, shapes = _describe_structure(config)
        if {name: array.shape for name, array in arrays.items()} != shapes:
            raise ValueError(
                "the weights' names or shapes do not match the network's configuration"
            )
        flat = {
            path: variable_type(arrays[name])
            for (path, variable_type), name in zip(variable_types, shapes, strict=True)
        }
        return nnx.merge(graph, nnx.from_flat_state(flat))

    @classmethod
    def load(cls, path: weights.StrPath) -> "AVIntell":
        """Return the model that `save` or `jaxstoi train` wrote to `path`.

        Raises:
            ValueError: If the file is corrupt, or holds another kind of model.
        """
        arrays, settings = weights.load_weights(path, cls.kind), weights.read_settings(path)
        try:
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise ValueError("some weights are not finite")
            device_arrays = devices.put_on_device(
                {name: a.astype(np.float32) for name, a in arrays.items()}
            )
            return cls.from_arrays(NetworkConfig.from_settings(settings), device_arrays)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid AVIntell model: {error}") from error

    @classmethod
    def default(cls) -> "AVIntell":
        """Return the shipped model. It predicts a speech recogniser, not people: fine-tune it."""
        return cls.load(DEFAULT_PATH)

    def with_encoder(self, source: weights.StrPath) -> "AVIntell":
        """Return a copy of the model that loads its Whisper encoder from `source`.

        Args:
            source: As for `WhisperEncoder.load`, such as a directory.

        Raises:
            ValueError: If the preset has no encoder, or `source` has different weights.
            FileNotFoundError: If `source` does not exist or cannot be downloaded.
        """
        if self.config.encoder is None:
            raise ValueError(f"a model of the preset {self.config.preset} has no encoder")
        encoder_name = self.config.encoder._replace(source=published.resolve_source(source))
        encoder_name.validate_checksum()
        return self.from_arrays(self.config._replace(encoder=encoder_name), self.get_arrays())

    def get_settings(self) -> dict[str, Any]:
        """Return the configuration as JSON values."""
        return self.config.to_settings()

    def save(self, path: weights.StrPath) -> None:
        """Write the model to `path` as a safetensors file."""
        weights.save_weights(path, self.kind, self.get_arrays(), self.get_settings())


@functools.cache
def _describe_structure(config: NetworkConfig) -> tuple[Any, list[Any], dict[str, tuple[int, ...]]]:
    """Return the graph of `config` and its weights' paths, types and shapes, allocating none."""
    model = nnx.eval_shape(lambda: AVIntell(**config._asdict()))
    graph, state = nnx.split(model)
    variable_types = [(path, type(variable)) for path, variable in nnx.to_flat_state(state)]
    return graph, variable_types, {name: array.shape for name, array in model.get_arrays().items()}
