"""Resampling by the DFT of a whole signal, as `scipy.signal.resample` does, at a traced length."""

import math

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import lax
from jaxtyping import Array, Complex, Int

from jaxstoi.dsp.platforms import prevent_fusion, select_by_platform


def _compute_phasors(angles: Array) -> Array:
    return prevent_fusion(lax.complex(jnp.cos(angles), jnp.sin(angles)))


def _compute_chirp(count: int, period: Int[Array, ""], dtype: np.dtype) -> Complex[Array, " count"]:
    """Return exp(i pi k^2 / `period`) for k < `count`. k^2 overflows; its remainder is exact."""
    indices = jnp.arange(count, dtype=jnp.int32)
    turns = jnp.round(indices.astype(dtype) ** 2 / (2 * period).astype(dtype)).astype(jnp.int32)
    remainder = indices * indices - turns * (2 * period)
    return _compute_phasors(remainder.astype(dtype) * (math.pi / period.astype(dtype)))


def _slice_chirp(chirp: Array, start: int, stop: int) -> Array:
    """Return the even sequence `chirp` from `start`, which may be negative, to `stop`."""
    return jnp.concatenate([chirp[max(-start, 0) : 0 : -1], chirp[max(start, 0) : stop]])


def _convolve_by_fft(
    signals: Complex[Array, "rows time"], kernel: Complex[Array, "1 size"]
) -> Array:
    """Convolve `signals` with a longer `kernel`. The first `time - 1` results are aliased."""
    min_size = kernel.shape[1]

    def convolve_as_vector() -> Array:
        size = scipy.fft.next_fast_len(min_size, real=True)
        return jnp.fft.ifft(jnp.fft.fft(signals, size) * jnp.fft.fft(kernel, size))[:, :min_size]

    def convolve_as_matrix() -> Array:
        """One Cooley-Tukey step gives batches of short transforms, which the CPU vectorises."""
        height = scipy.fft.next_fast_len(math.isqrt(min_size), real=True)
        width = scipy.fft.next_fast_len(-(-min_size // height), real=True)
        size, dtype = height * width, kernel.real.dtype
        exponents = jnp.outer(jnp.arange(width, dtype=dtype), jnp.arange(height, dtype=dtype))
        twiddles = _compute_phasors(-2 * math.pi / size * exponents)[None]

        def compute_spectra(rows: Array) -> Array:
            matrices = jnp.pad(prevent_fusion(rows), ((0, 0), (0, size - rows.shape[1])))
            matrices = prevent_fusion(matrices).reshape(-1, height, width)
            return jnp.fft.fft((jnp.fft.fft(matrices.mT) * twiddles).mT)

        spectra = compute_spectra(signals) * compute_spectra(kernel)
        matrices = jnp.fft.ifft(jnp.fft.ifft(spectra).mT * twiddles.conj()).mT
        return prevent_fusion(matrices.reshape(-1, size))[:, :min_size]

    return select_by_platform(cpu=convolve_as_matrix, default=convolve_as_vector)


def _compute_chirp_transform(
    values: Array, period: Array, input_start: int, output_start: int, count: int
) -> Array:
    """Return the sums over t of `values[t]` exp(2 pi i t k / `period`), by Bluestein's identity.

    t counts from `input_start` along the last axis. k takes `count` values from `output_start`.
    """
    size, offset = values.shape[-1], output_start - input_start
    ranges = (
        (input_start, input_start + size),
        (offset - size + 1, offset + count),
        (output_start, output_start + count),
    )
    chirp = _compute_chirp(int(np.abs(ranges).max()) + 1, period, values.real.dtype)
    input_chirp, kernel, output_chirp = (_slice_chirp(chirp, *bounds)[None] for bounds in ranges)
    return _convolve_by_fft(values * input_chirp, kernel.conj())[:, size - 1 :] * output_chirp


def resample_by_dft(
    signals: Complex[Array, "rows time"],
    length: Int[Array, ""],
    new_length: Int[Array, ""],
    size: int,
) -> Complex[Array, "rows size"]:
    """Resample `signals`, which are zero after `length`, to `new_length` samples.

    The result has `size` samples, of which those after `new_length` are undefined.
    """
    half, dtype = min(signals.shape[-1], size) // 2, signals.real.dtype
    length, new_length = jnp.maximum(length, 1), jnp.maximum(new_length, 1)
    spectra = _compute_chirp_transform(signals.conj(), length, 0, -half, 2 * half + 1).conj()
    doubled_bins, min_length = (
        2 * jnp.abs(jnp.arange(-half, half + 1, dtype=jnp.int32)),
        jnp.minimum(length, new_length),
    )
    # A bin at the input's Nyquist frequency represents both signs, so each gets half of it.
    weights = jnp.where(doubled_bins == length, 0.5, 1).astype(dtype) * (
        doubled_bins <= min_length
    ).astype(dtype)
    gains = (weights / length.astype(dtype)).astype(signals.dtype)
    return _compute_chirp_transform(spectra * gains[None], new_length, -half, 0, size)
