"""The pairs that the numerics comparison runs on: clean recordings, and the same in noise."""

from typing import Any

import numpy as np

from jaxstoi import degradations
from jaxstoi.corpus.loading import load_recordings
from jaxstoi.dsp import synthetic
from jaxstoi.engine.audio import Audio
from jaxstoi.numerics import literal
from jaxstoi.numerics.stages import Pair

_MAX_SECONDS, _MAX_SAMPLE_COUNT = 10, 480_000  # of each recording, whichever is less
_SNR_DB = 0
_BUILT_IN_SECONDS = 3


def _make_pair(name: str, audio: Audio) -> tuple[str, Pair]:
    """Return `name`, and the start of `audio` paired with itself in speech-shaped noise."""
    rate = audio.sample_rate
    excerpt = audio.cut(0, min(_MAX_SECONDS * rate, _MAX_SAMPLE_COUNT))
    excerpt.copy_into(samples := np.zeros(excerpt.size, np.float32))
    clean = samples.astype(float)
    if excerpt.decode_error or not np.isfinite(clean).all():
        raise ValueError(f"{name} {excerpt.decode_error or 'holds NaN or infinity'}")
    kept_indices = []
    if clean.size > rate / 10:
        kept_indices = literal.find_speech_frames(literal.resample(clean, rate))
    if len(kept_indices) <= literal.SEGMENT or not clean.std():
        raise ValueError(
            f"{name} has less than 0.41 s of speech in its first {excerpt.seconds:.1f} s"
        )
    noise = degradations.speech_shaped_noise(clean, np.random.default_rng(0))
    degraded = degradations.mix(clean, noise, _SNR_DB).astype(np.float32)
    return name, Pair(
        clean, degraded.astype(float), rate, kept_indices, clean.size / rate, len(kept_indices)
    )


def make_pairs(
    clean: Any, sample_rate: float | None, limit: int
) -> tuple[list[tuple[str, Pair]], int]:
    """Return at most `limit` named pairs, evenly spaced over `clean`, and its recording count."""
    if clean is None:
        signal = synthetic.generate_syllables(_BUILT_IN_SECONDS, np.random.default_rng(0))
        return [_make_pair("the built-in signal", Audio.from_array(signal, synthetic.RATE))], 1
    recordings = load_recordings(clean, sample_rate=sample_rate, is_clean_only=True)
    indices = np.linspace(0, len(recordings) - 1, min(limit, len(recordings))).astype(int).tolist()
    pairs = [_make_pair(*named) for named in recordings.read_signals(indices)]
    seconds = max(pair.padded_seconds for _, pair in pairs)
    kept_count = max(pair.padded_kept_count for _, pair in pairs)
    return [
        (name, pair._replace(padded_seconds=seconds, padded_kept_count=kept_count))
        for name, pair in pairs
    ], len(recordings)
