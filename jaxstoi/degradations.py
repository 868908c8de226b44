"""Noise, reverberation and binary masks for making test and training data.

Signals are NumPy arrays of floats, of shape (samples,). Levels and ratios are in dB.
"""

from collections.abc import Sequence

import numpy as np
from scipy import signal as sig

from jaxstoi.dsp.filterbanks import compute_erb
from jaxstoi.engine.validation import validate_sample_rate

Random = np.random.Generator | np.random.RandomState

_MASK_FRAME_SECONDS, _WELCH_FRAME_SIZE = 0.02, 512


def _validate_signal(values: np.ndarray, name: str, allow_silence: bool = True) -> np.ndarray:
    """Return `values` as a non-empty 1-D array of floats, or raise an error about `name`."""
    samples = np.asarray(values)
    if samples.ndim != 1 or not samples.size or samples.dtype.kind != "f":
        raise ValueError(
            f"{name} must be 1-D floats; got shape {samples.shape} and dtype {samples.dtype}"
        )
    if not allow_silence and not samples.std() > 0:
        raise ValueError(f"{name} is silent or not finite, so its level cannot be set")
    return samples


def excerpt(signal: np.ndarray, size: int, rng: Random) -> np.ndarray:
    """Return `size` samples of `signal` from a random index on, wrapping around at the end.

    Args:
        signal: The source, of shape (samples,).
        size: The number of samples to return. It may exceed the length of `signal`.
        rng: A NumPy random generator.

    Returns:
        An array of shape (size,).

    Raises:
        ValueError: If `signal` is not a non-empty 1-D array of floats.

    Example:
        >>> excerpt(np.arange(4.0), 6, np.random.RandomState(0)).tolist()
        [2.0, 3.0, 0.0, 1.0, 2.0, 3.0]
    """
    signal = _validate_signal(signal, "signal")
    start = int(rng.uniform(0, signal.size))
    return np.resize(np.concatenate([signal[start : start + size], signal[:start][:size]]), size)


def mix(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Add `noise` to `speech` at a signal-to-noise ratio of `snr_db`.

    Args:
        speech: The target signal, of shape (samples,). Its level is unchanged.
        noise: A 1-D signal, which is repeated or truncated to the length of `speech`.
        snr_db: The ratio over the entire signal, pauses included.

    Returns:
        The mixture, with the shape of `speech`.

    Raises:
        ValueError: If a signal is not a non-empty 1-D array of floats, or `noise` is silent.

    Example:
        >>> speech, noise = np.random.default_rng(0).normal(size=(2, 16000))
        >>> round(float((mix(speech, noise, 20) - speech).std() / speech.std()), 3)
        0.1
    """
    speech = _validate_signal(speech, "speech")
    noise = np.resize(_validate_signal(noise, "noise"), speech.size)
    noise = _validate_signal(noise, "noise", allow_silence=False)
    return speech + noise * (speech.std() / noise.std() * 10 ** (-snr_db / 20))


def speech_shaped_noise(speech: np.ndarray, rng: Random) -> np.ndarray:
    """Return stationary noise with the level and long-term spectrum of `speech`.

    Args:
        speech: A signal of shape (samples,).
        rng: A NumPy random generator.

    Returns:
        Gaussian noise with the shape of `speech`.

    Raises:
        ValueError: If `speech` is not a non-empty 1-D array of floats.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> round(float(speech_shaped_noise(rng.normal(0, 0.5, 16000), rng).std()), 1)
        0.5
    """
    speech = _validate_signal(speech, "speech")
    frequencies, power = sig.welch(speech, nperseg=min(_WELCH_FRAME_SIZE, speech.size))
    gains = np.interp(np.fft.rfftfreq(speech.size), frequencies, np.sqrt(power))
    # The power is half the mean of the one-sided density, so the noise has the speech's level.
    return np.fft.irfft(np.fft.rfft(rng.normal(size=speech.size)) * gains, speech.size) / 2**0.5


def babble(talkers: Sequence[np.ndarray], size: int, rng: Random) -> np.ndarray:
    """Return the sum of a random `excerpt` of each of `talkers`, each scaled to an RMS of 1.

    Args:
        talkers: 1-D signals, of any lengths.
        size: The number of samples to return.
        rng: A NumPy random generator.

    Returns:
        An array of shape (size,).

    Raises:
        ValueError: If `talkers` is empty, or one is silent or not a 1-D array of floats.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> babble(rng.normal(size=(4, 8000)), 16000, rng).shape
        (16000,)
    """
    if not len(talkers):
        raise ValueError("talkers must have at least one signal; got 0")
    voices = [
        _validate_signal(talker, f"talkers[{index}]", allow_silence=False)
        for index, talker in enumerate(talkers)
    ]
    return np.sum([excerpt(voice, size, rng) / voice.std() for voice in voices], axis=0)


def room_response(rt60: float, sample_rate: int, rng: Random, drr_db: float = 0.0) -> np.ndarray:
    """Return a synthetic room impulse response: a unit impulse, then exponentially decaying noise.

    Args:
        rt60: The time in seconds in which the tail decays by 60 dB, from 0.01 to 30.
        sample_rate: The sample rate in Hz.
        rng: A NumPy random generator.
        drr_db: The ratio of direct to reverberant energy.

    Returns:
        An array of `round(rt60 * sample_rate)` samples.

    Raises:
        ValueError: If `rt60` or `sample_rate` is out of range.

    Example:
        >>> room_response(0.5, 16000, np.random.default_rng(0)).shape
        (8000,)
    """
    if not 0.01 <= rt60 <= 30:
        raise ValueError(f"rt60 must be from 0.01 to 30 seconds; got {rt60}")
    times = np.arange(1, round(rt60 * validate_sample_rate(sample_rate))) / sample_rate
    tail = rng.normal(size=times.size) * 10 ** (-3 * times / rt60)
    return np.r_[1, tail / np.linalg.norm(tail) * 10 ** (-drr_db / 20)]


def direct_sound(response: np.ndarray) -> int:
    """Locate the direct sound in the impulse response `response`.

    Args:
        response: An impulse response, of shape (samples,).

    Returns:
        The index of the first sample within 20 dB of the peak.

    Raises:
        ValueError: If `response` is empty.

    Example:
        >>> direct_sound(np.array([0.0, 0.01, 0.5, 1.0]))
        2
    """
    return int(np.argmax(np.abs(response) >= 0.1 * np.abs(response).max()))


def reverberate(speech: np.ndarray, response: np.ndarray, onset: int | None = None) -> np.ndarray:
    """Convolve `speech` with `response`, and remove the delay of the direct sound.

    Args:
        speech: A signal of shape (samples,).
        response: A 1-D impulse response at the same sample rate.
        onset: The index of the direct sound in `response`; by default `direct_sound(response)`.

    Returns:
        A signal that is aligned with `speech` and has its shape.

    Raises:
        ValueError: If a signal is not a non-empty 1-D array of floats, or `onset` is out of range.

    Example:
        >>> reverberate(np.array([1.0, 2.0, 3.0]), np.array([0.0, 1.0, 0.5])).round(3).tolist()
        [1.0, 2.5, 4.0]
    """
    speech, response = _validate_signal(speech, "speech"), _validate_signal(response, "response")
    if onset is None:
        onset = direct_sound(response)
    if not 0 <= onset < response.size:
        raise ValueError(f"onset must be an index of response in [0, {response.size}); got {onset}")
    return sig.fftconvolve(speech, response)[onset : onset + speech.size]


def _apply_binary_mask(
    speech: np.ndarray,
    noise: np.ndarray,
    masker: np.ndarray | None,
    sample_rate: int,
    snr_db: float,
    rc_db: float,
) -> np.ndarray:
    """Mix `speech` and `noise`, and keep the cells where `speech` exceeds `masker` by `rc_db`.

    `masker` has the level of `speech`. With `None`, the speech's long-term spectrum is used.
    """
    mixture = mix(speech, noise, snr_db)
    hop = round(_MASK_FRAME_SECONDS * validate_sample_rate(sample_rate) / 2)
    transform = sig.ShortTimeFFT(sig.get_window("hann", 2 * hop), hop, sample_rate)
    # Cells are about as wide as auditory filters: each bin sums those within half an ERB.
    is_in_band = np.abs(transform.f[:, None] - transform.f) <= compute_erb(transform.f[:, None]) / 2
    speech_power = is_in_band @ transform.spectrogram(speech)
    if masker is None:
        masker_power = speech_power.mean(1, keepdims=True)
    else:
        masker_power = is_in_band @ transform.spectrogram(masker)
    mask = speech_power > masker_power * 10 ** (rc_db / 10)
    return transform.istft(transform.stft(mixture) * mask, k1=mixture.size)


def ideal_binary_mask(
    speech: np.ndarray, noise: np.ndarray, sample_rate: int, snr_db: float, rc_db: float = 0.0
) -> np.ndarray:
    """Mix `speech` and `noise`, and keep the cells whose local SNR exceeds `snr_db + rc_db`.

    Args:
        speech: The target signal, of shape (samples,).
        noise: A 1-D signal, as for `mix`.
        sample_rate: The sample rate in Hz. A time-frequency cell is 20 ms by one ERB.
        snr_db: The signal-to-noise ratio of the mixture.
        rc_db: The relative criterion. With `-np.inf`, every cell that has speech is kept.

    Returns:
        The masked mixture, with the shape of `speech`.

    Raises:
        ValueError: As for `mix`, or if `sample_rate` is out of range.

    Example:
        >>> speech, noise = np.random.default_rng(0).normal(size=(2, 16000))
        >>> ideal_binary_mask(speech, noise, 16000, snr_db=-10).shape
        (16000,)
    """
    masker = mix(speech, noise, 0) - speech
    return _apply_binary_mask(speech, noise, masker, sample_rate, snr_db, rc_db)


def target_binary_mask(
    speech: np.ndarray, noise: np.ndarray, sample_rate: int, snr_db: float, rc_db: float = 0.0
) -> np.ndarray:
    """Mix `speech` and `noise`, and keep the cells where `speech` exceeds its long-term spectrum.

    Args:
        speech: The target signal, of shape (samples,).
        noise: A 1-D signal, as for `mix`. The mask does not depend on it.
        sample_rate: The sample rate in Hz. A time-frequency cell is 20 ms by one ERB.
        snr_db: The signal-to-noise ratio of the mixture.
        rc_db: The relative criterion: the margin by which a cell must exceed the spectrum.

    Returns:
        The masked mixture, with the shape of `speech`.

    Raises:
        ValueError: As for `mix`, or if `sample_rate` is out of range.

    Example:
        >>> speech, noise = np.random.default_rng(0).normal(size=(2, 16000))
        >>> target_binary_mask(speech, noise, 16000, snr_db=-10).shape
        (16000,)
    """
    return _apply_binary_mask(speech, noise, None, sample_rate, snr_db, rc_db)
