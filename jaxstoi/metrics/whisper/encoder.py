"""Whisper's encoder in Flax NNX. It runs at a clip's length, without padding to 30 s."""

import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.numerics import mask_padding, matmul
from jaxstoi.dsp.platforms import select_by_platform
from jaxstoi.engine import devices
from jaxstoi.engine.runtime import is_jax_initialized
from jaxstoi.errors import format_option
from jaxstoi.io import weights
from jaxstoi.io.checksums import hash_model
from jaxstoi.metrics.whisper import published, spectrogram

HOP = 2 * spectrogram.HOP  # samples from one of the encoder's frames to the next
MAX_SAMPLE_COUNT = 30 * spectrogram.RATE  # the length of the positional embedding
DEFAULT_SOURCE = "openai/whisper-base"

Arrays = Mapping[str, np.ndarray]


def standardize_frames(states: Float[Array, "*frames width"]) -> Float[Array, "*frames width"]:
    """Return `states` with a mean of 0 and a variance of 1 in each frame."""
    centered = states - states.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + 1e-5)


class _Affine(nnx.Module):
    """The layers `names` as one product. A convolution's inputs are its concatenated taps."""

    def __init__(self, arrays: Arrays, *names: str) -> None:
        kernels = [np.moveaxis(arrays[f"{name}.weight"], 1, -1) for name in names]
        biases = [
            np.zeros_like(kernel[:, 0]) if name.endswith("k_proj") else arrays[f"{name}.bias"]
            for name, kernel in zip(names, kernels, strict=True)
        ]
        # With a row for each output, the CPU's product is faster than with a column for each.
        kernel = np.vstack([kernel.reshape(len(kernel), -1) for kernel in kernels])
        self.kernel, self.bias = map(nnx.Param, devices.put_on_device([kernel, np.hstack(biases)]))

    def __call__(self, inputs: Float[Array, "frames inputs"]) -> Float[Array, "frames outputs"]:
        kernel, bias = (p.get_value().astype(inputs.dtype) for p in (self.kernel, self.bias))
        return matmul(inputs, kernel.T) + bias[None]


class _LayerNorm(nnx.Module):
    def __init__(self, arrays: Arrays, name: str) -> None:
        scale_and_shift = np.stack([arrays[f"{name}.weight"], arrays[f"{name}.bias"]])
        self.scale_and_shift = nnx.Param(devices.put_on_device(scale_and_shift))

    def __call__(self, states: Float[Array, "frames width"]) -> Float[Array, "frames width"]:
        scale_and_shift = self.scale_and_shift.get_value().astype(states.dtype)
        return standardize_frames(states) * scale_and_shift[:1] + scale_and_shift[1:]


class _Layer(nnx.Module):
    """Self-attention and then two dense layers, each with a residual connection."""

    def __init__(self, arrays: Arrays, name: str, head_count: int) -> None:
        self.head_count = head_count
        self.before_attention = _LayerNorm(arrays, f"{name}.self_attn_layer_norm")
        self.projections = _Affine(arrays, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.attended = _Affine(arrays, f"{name}.self_attn.out_proj")
        self.before_dense = _LayerNorm(arrays, f"{name}.final_layer_norm")
        self.widen, self.narrow = (_Affine(arrays, f"{name}.fc{n}") for n in (1, 2))

    def __call__(
        self, states: Float[Array, "frames width"], is_valid: Bool[Array, " frames"]
    ) -> Array:
        projected = self.projections(self.before_attention(states))
        projected_by_head = projected.reshape(len(states), 3, self.head_count, -1).transpose(
            1, 2, 0, 3
        )
        queries, keys, values = jnp.unstack(projected_by_head)
        logits = matmul(queries * queries.shape[-1] ** -0.5, keys.mT)
        attention_weights = jax.nn.softmax(
            jnp.where(is_valid[None, None], logits, jnp.finfo(logits.dtype).min)
        )
        states += self.attended(
            matmul(attention_weights, values).swapaxes(0, 1).reshape(states.shape)
        )
        return states + self.narrow(_apply_gelu(self.widen(self.before_dense(states))))


def _apply_gelu(inputs: Array) -> Array:
    return inputs * (0.5 + 0.5 * jax.lax.erf(inputs * 0.5**0.5))


def _stack_taps(frames: Array, is_valid: Array, stride: int) -> Array:
    """Concatenate every `stride`th of `frames` with its two neighbours, zero unless `is_valid`."""
    padded = jnp.pad(jnp.where(is_valid[:, None], frames, 0), ((1, 1), (0, 0)))
    return jnp.hstack([padded[n : n + len(frames) : stride] for n in range(3)])


class WhisperEncoder(nnx.Module):
    """The encoder of a published Whisper model. Create one with `load` or `default`."""

    kind: ClassVar[str] = "whisper_encoder"

    def __init__(self, arrays: Arrays, layers: int, heads: int) -> None:
        self.width, self.mel_count, _ = arrays["conv1.weight"].shape
        # Trained models store this, so it hashes the published arrays, not this class's layout.
        self.checksum = hash_model(arrays)
        self.first, self.second = (_Affine(arrays, f"conv{n}") for n in (1, 2))
        self.positions = nnx.Param(devices.put_on_device(arrays["embed_positions.weight"]))
        self.layers = nnx.List([_Layer(arrays, f"layers.{n}", heads) for n in range(layers)])
        self.last = _LayerNorm(arrays, "layer_norm")

    @classmethod
    def load(cls, source: weights.StrPath) -> "WhisperEncoder":
        """Read a model from a directory, or from the Hugging Face Hub with the extra `whisper`.

        Args:
            source: A directory with config.json and model.safetensors, or its shards and their
                index; a size, such as "small"; or a name on the Hub, such as
                "openai/whisper-large-v3". Quantized and pickled checkpoints are refused.

        Returns:
            The model's encoder, with float32 weights.

        Raises:
            FileNotFoundError: If `source` does not exist or cannot be downloaded.
            ModuleNotFoundError: If a download needs the extra `whisper`.
            ValueError: If the model is incomplete, corrupt, quantized, pickled or not Whisper.

        Example:
            >>> WhisperEncoder.load("tiny").width  # doctest: +SKIP
            384
        """
        arrays, layer_count, head_count = published.read_encoder(source)
        try:
            return cls(arrays, layer_count, head_count)
        except KeyError as error:
            raise ValueError(
                f"{source} lacks the encoder's array {error}: download the model again"
            ) from error

    @staticmethod
    def default() -> "WhisperEncoder":
        """Return the encoder of whisper-base. The first call on a machine downloads 290 MB."""
        return _load_default_encoder(is_jax_initialized())

    @property
    def feature_layer_index(self) -> int:
        """The index of the layer that best predicts listeners: the last of the first two thirds."""
        return max(round(2 / 3 * len(self.layers)), 1) - 1

    def hash_weights(self) -> str:
        """Return a digest of the pytree's leaves, in order. Journals store it."""
        return hash_model({f"{n:04}": a for n, a in enumerate(jax.tree.leaves(self))})

    def iterate_states(
        self, samples: ArrayLike, length: ArrayLike | None = None
    ) -> Iterator[Float[Array, "frames width"]]:
        """Yield the output of each layer. `samples` and `length` are as for `__call__`."""
        signal = jnp.asarray(samples)
        if signal.ndim != 1 or not 0 < signal.size <= MAX_SAMPLE_COUNT:
            raise ValueError(f"samples must be one clip of up to 30 s; got shape {signal.shape}")
        valid_count = jnp.asarray(signal.size if length is None else length)
        signal = jnp.pad(mask_padding(signal, valid_count), (0, -signal.size % HOP))
        is_valid = jnp.arange(0, signal.size, HOP, dtype=valid_count.dtype) < valid_count
        is_valid_mel = jnp.repeat(is_valid, 2)
        mels = spectrogram.compute_log_mels(signal, is_valid_mel, self.mel_count)
        states = _apply_gelu(self.first(_stack_taps(mels, is_valid_mel, 1)))
        states = _apply_gelu(self.second(_stack_taps(states, is_valid_mel, 2)))
        states += self.positions.get_value()[: is_valid.size].astype(states.dtype)
        for layer in self.layers:
            yield (states := layer(states, is_valid))

    def __call__(
        self, samples: ArrayLike, length: ArrayLike | None = None
    ) -> Float[Array, "frames width"]:
        """Return the features of one clip.

        Args:
            samples: Up to 30 s of floats at 16 kHz. Use `jax.vmap` for a batch.
            length: The valid sample count. Later samples do not affect the valid frames.

        Returns:
            An array of shape (frames, width), with a frame for each 20 ms, rounded up.

        Raises:
            ValueError: If `samples` is not one-dimensional, is empty, or is longer than 30 s.

        Example:
            >>> WhisperEncoder.default()(np.zeros(16000, np.float32)).shape  # doctest: +SKIP
            (50, 512)
        """

        def compute_features() -> Array:
            *_, states = self.iterate_states(samples, length)
            return self.last(states)

        # Each platform is traced separately, because `matmul` has a different form on the CPU.
        return select_by_platform(cpu=compute_features, default=compute_features)


class EncoderName(NamedTuple):
    """A trained model's reference to its encoder. Model files store the field names."""

    source: str
    checksum: str
    width: int

    @classmethod
    def from_source(cls, source: "weights.StrPath | EncoderName") -> "EncoderName":
        """Return the name of the encoder at `source`, which is loaded for its checksum."""
        if isinstance(source, EncoderName):
            return source
        encoder = WhisperEncoder.load(source)
        return cls(published.resolve_source(source), encoder.checksum, encoder.width)

    def load(self) -> WhisperEncoder:
        """Return the encoder at `source`. Raises ValueError if its checksum has changed."""
        devices.get_local_layout()  # starts JAX, so that the weights are put on the device once
        return _load_named_encoder(self, True)

    def validate_checksum(self) -> None:
        """Raise if `source` has different weights, without starting JAX."""
        _load_named_encoder(self, is_jax_initialized())


# `is_on_device` is only a cache key. An encoder that was loaded before JAX started is loaded once
# more afterwards, so that it is not copied to the device on every call.
@functools.lru_cache(maxsize=1)
def _load_default_encoder(is_on_device: bool) -> WhisperEncoder:
    return WhisperEncoder.load(DEFAULT_SOURCE)


@functools.lru_cache(maxsize=2)
def _load_named_encoder(name: EncoderName, is_on_device: bool) -> WhisperEncoder:
    advice = f"Give that encoder as a second {format_option('model')}, or to `with_encoder`"
    try:
        encoder = WhisperEncoder.load(name.source)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"this model needs its Whisper encoder: {error}. {advice}"
        ) from error
    if encoder.checksum != name.checksum:
        raise ValueError(
            f"this model was trained with a Whisper encoder whose checksum is {name.checksum}, "
            f"but {name.source} has {encoder.checksum}. {advice}"
        )
    return encoder
