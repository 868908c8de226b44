"""Whether two channels hold one talker, as two ears do, or a talker each."""

import numpy as np

from jaxstoi.engine.audio import Audio

_FRAME_SECONDS = 0.02
_EXCERPT_COUNT, _EXCERPT_SECONDS = 6, 10  # spread over a long recording
_EDGES_HZ = np.array([100, 300, 500, 750, 1050, 1400, 1900, 2500, 3200, 4000])
_FLOOR = 1e-4  # of the loudest frame's power; a channel that stays below is silent
_MAX_LAG_FRAMES = 3  # frames by which one microphone may follow the other
_MIN_CORRELATION = 0.25  # one talker's ears correlate by about 0.7, and two talkers by under 0.1
# Each of two talkers has 12 dB over the other in this share of the frames.
_POWER_RATIO, _FRAME_SHARE = 16, 0.1


def _compute_band_powers(audio: Audio) -> np.ndarray:
    """Return the powers of one channel of `audio`, with shape (frames, bands)."""
    size = round(_FRAME_SECONDS * audio.sample_rate)
    audio.copy_into(samples := np.zeros(audio.size, np.float32))
    frames = samples[: samples.size // size * size].reshape(-1, size)
    power = np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32))) ** 2
    edges = np.unique((_EDGES_HZ * _FRAME_SECONDS).clip(max=size // 2).astype(int))
    return np.add.reduceat(power, edges, axis=1)[:, :-1]


def has_different_talkers(stereo: Audio) -> bool:
    """Return whether the channels of `stereo` alternate in level, or have unrelated envelopes."""
    size = _EXCERPT_SECONDS * stereo.sample_rate
    starts = range(0, stereo.size, max(size, -(-stereo.size // _EXCERPT_COUNT)))
    with np.errstate(all="ignore"):  # samples that are not finite are reported later
        excerpts = (
            [_compute_band_powers(stereo.cut(n, n + size, channel)) for channel in (0, 1)]
            for n in starts
        )
        powers = np.concatenate(list(excerpts), axis=1)
        levels = powers.sum(2)
        floor = _FLOOR * levels.max(initial=0)
        if len(levels[0]) < 0.4 / _FRAME_SECONDS or not (levels.max(1) > floor).all():
            return False
        active = levels[:, levels.max(0) > 10 * floor]
        if (active > _POWER_RATIO * active[::-1]).mean(1).min() > _FRAME_SHARE:
            return True
        envelopes = (powers / levels.max(1)[:, None, None] + _FLOOR / 100) ** 0.2
        x, y = (change / np.linalg.norm(change) for change in envelopes[:, 2:] - envelopes[:, :-2])
        return (
            max(np.sum(x * np.roll(y, n, 0)) for n in range(-_MAX_LAG_FRAMES, _MAX_LAG_FRAMES + 1))
            < _MIN_CORRELATION
        )
