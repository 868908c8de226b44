"""Finding the delay between two signals, and undoing it."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import lax
from jaxtyping import Array, Float, Int

from jaxstoi.dsp.platforms import prevent_fusion

_PEAK_WINDOW_SIZE = 32  # delays around a peak
_FFT_BATCH = 8  # the CPU's FFT vectorises across this many transforms
_MAX_BLOCK_FACTOR = 6  # block length in multiples of `max_delay`; longer ones exceed the cache


def find_first_maximum(values: Array) -> Int[Array, "..."]:
    """Return `values.argmax(0)`, in a form that the CPU vectorises."""
    indices = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    return jnp.where(values == values.max(0, keepdims=True), indices, len(values) - 1).min(0)


def _pad_zeros(signals: Array, before: int, after: int) -> Array:
    """Pad the last axis of `signals` by concatenation, which on the CPU beats `jnp.pad`."""
    left, right = (jnp.zeros((*signals.shape[:-1], n), signals.dtype) for n in (before, after))
    return prevent_fusion(jnp.concatenate(prevent_fusion([left, signals, right]), -1))


def compute_cross_correlation(x: Array, y: Array, max_delay: int) -> Float[Array, " 2*max_delay+1"]:
    """Return the sums of `x[n] * y[n + delay]`, for delays from -`max_delay` to `max_delay`.

    `x` is split into blocks, because a batch of short transforms is faster than one long one. If
    the delays span more than a block, they are split into groups too.
    """
    x, y = lax.stop_gradient((x, y))
    block_count = _FFT_BATCH * -(-x.size // (_FFT_BATCH * _MAX_BLOCK_FACTOR * max_delay))
    hop, delay_count = -(-x.size // block_count), 2 * max_delay + 1
    group_size = min(delay_count, hop)
    group_count = -(-delay_count // group_size)
    size = scipy.fft.next_fast_len(hop + group_size - 1, real=True)

    blocks = jnp.pad(x, (0, block_count * hop - x.size)).reshape(block_count, hop)
    starts = hop * np.arange(block_count + group_count - 1, dtype=np.int32)
    padded = _pad_zeros(y, max_delay, max(int(starts[-1]) + size - max_delay - y.size, 0))
    windows = jax.vmap(lambda start: lax.dynamic_slice(padded, [start], [size]))(starts)
    x_spectra, y_spectra = jnp.fft.rfft(_pad_zeros(blocks, 0, size - hop)), jnp.fft.rfft(windows)
    products = (
        x_spectra[block : block + 1].conj() * y_spectra[block : block + group_count]
        for block in range(block_count)
    )
    return jnp.fft.irfft(sum(products), size)[:, :group_size].ravel()[:delay_count]


def find_best_delay(x: Array, y: Array, max_delay: int) -> Int[Array, ""]:
    """Return the last delay in [-`max_delay`, `max_delay`) at which `x` and `y` correlate best.

    The peak of smooth signals is so flat that rounding would select among its samples. So the
    differences between consecutive delays are correlated, and are summed again near the peak.
    """
    differences = -compute_cross_correlation(x, jnp.diff(_pad_zeros(y, 1, 1)), max_delay)[:0:-1]
    start = (find_first_maximum(jnp.cumsum(differences)) - _PEAK_WINDOW_SIZE // 2).clip(
        0, differences.size - _PEAK_WINDOW_SIZE
    )
    return (
        max_delay
        - 1
        - start
        - find_first_maximum(
            jnp.cumsum(lax.dynamic_slice(differences, [start], [_PEAK_WINDOW_SIZE]))
        )
    )


def shift_signal(signal: Array, advance: Array, max_delay: int) -> Array:
    """Return `signal[n + advance]`, which is 0 outside `signal`. `abs(advance) <= max_delay`."""
    return lax.dynamic_slice(
        _pad_zeros(signal, max_delay, max_delay), [max_delay + advance], [signal.size]
    )
