"""Speech and noise to train on: heavily augmented recordings, and synthesised noises."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft, ndimage
from scipy import signal as sig

from jaxstoi import degradations
from jaxstoi.dsp.resample import RATE
from train.material import Material
from train.predictor import signals, studio
from train.predictor.signals import (
    OCTAVES,
    SAMPLE_COUNT,
    TIMES,
    Random,
    apply_filter,
    db_to_gain,
    draw_bernoulli,
    draw_choice,
    draw_log_uniform,
    make_random_curve,
    make_random_equaliser,
    make_white_noise,
    normalize_rms,
)

_WAVETABLE_SIZE = 2048  # samples in one period


def _make_stationary_noise(rng: Random) -> np.ndarray:
    """Return noise with a slope from white to brown, and sometimes resonances."""
    tilt = db_to_gain(OCTAVES * rng.uniform(-8, 1))
    gains = tilt * make_random_equaliser(rng, rng.uniform(0, 2.5) ** 2)
    for _ in range(draw_choice(rng, {0: 4, 1: 1, 4: 1})):
        distance = (OCTAVES - rng.uniform(-3.5, 2)) / draw_log_uniform(rng, 0.01, 0.4)
        gains *= 1 + draw_log_uniform(rng, 2, 20) / (1 + distance**2)
    return normalize_rms(apply_filter(make_white_noise(rng), gains))


def _make_periodic_wave(rng: Random, pitch_hz: np.ndarray, max_harmonic_count: int) -> np.ndarray:
    """Return a wave of random timbre whose fundamental at each sample is `pitch_hz`."""
    harmonics = np.arange(1, max(1, min(max_harmonic_count, int(RATE / 2 / pitch_hz.max()))) + 1)
    amplitudes = harmonics ** -rng.uniform(0.3, 2) * db_to_gain(rng.normal(0, 6, harmonics.size))
    spectrum = np.r_[0, amplitudes * np.exp(7j * rng.random(harmonics.size))]
    wavetable = np.fft.irfft(spectrum, _WAVETABLE_SIZE)
    phases = np.cumsum(pitch_hz * (_WAVETABLE_SIZE / RATE), dtype=float)
    indices = phases.astype(int) % _WAVETABLE_SIZE
    return normalize_rms(wavetable.astype(np.float32))[indices]


def _make_tonal_noise(rng: Random) -> np.ndarray:
    """Return a sound like hum, an engine, an alarm or a siren."""
    curve = make_random_curve(rng, draw_log_uniform(rng, 0.3, 6))
    deviation_octaves = curve * draw_choice(rng, {0: 2, 0.01: 2, 0.05: 1, 0.3: 1})
    is_low_pitched = draw_bernoulli(rng, 0.6)
    pitch = draw_log_uniform(rng, 25, 200) if is_low_pitched else draw_log_uniform(rng, 300, 2500)
    deviation_octaves *= 0.2 if is_low_pitched else 1
    max_harmonic_count = 100 if is_low_pitched else int(rng.integers(1, 8))
    sound = _make_periodic_wave(rng, pitch * 2**deviation_octaves, max_harmonic_count)
    return sound + _make_stationary_noise(rng) * db_to_gain(rng.uniform(-40, 0))


def _make_music(rng: Random) -> np.ndarray:
    """Return a few parts of plucked or sustained notes, sometimes with drums."""
    sound, beat = np.zeros(SAMPLE_COUNT, np.float32), int(RATE * rng.uniform(0.1, 0.35))
    for _ in range(rng.integers(1, 5)):
        length = beat * int(rng.choice([1, 2, 4]))
        root_hz = draw_log_uniform(rng, 70, 700)
        notes = root_hz * 2 ** (rng.integers(-7, 8, SAMPLE_COUNT // length + 1) / 12)
        elapsed = TIMES[:length]
        note_envelope = np.minimum(elapsed / draw_log_uniform(rng, 0.003, 0.08), 1)
        release = np.minimum(elapsed[::-1] / 0.01, 1)
        note_envelope *= np.exp(-elapsed / draw_log_uniform(rng, 0.08, 3)) * release
        note_gains = db_to_gain(rng.normal(0, 3, (notes.size, 1)))
        envelope = (note_gains * note_envelope).ravel()[:SAMPLE_COUNT]
        vibrato = 1 + rng.uniform(0, 0.1) ** 2 * np.sin(rng.uniform(25, 45) * TIMES)
        pitch_hz = np.repeat(notes, length)[:SAMPLE_COUNT] * vibrato
        sound += _make_periodic_wave(rng, pitch_hz, 30) * envelope
    drums = _make_impacts(rng, beat) * rng.uniform(0, 0.8) if draw_bernoulli(rng, 0.5) else 0
    return normalize_rms(sound) + drums


def _make_impacts(rng: Random, period: int | None = None) -> np.ndarray:
    """Return clicks, knocks and clatter, at random times or every `period` samples."""
    sound = np.zeros(2 * SAMPLE_COUNT, np.float32)
    if period is None and draw_bernoulli(rng, 0.3):
        period = int(RATE / draw_log_uniform(rng, 1, 25))
    for _ in range(rng.integers(1, 4)):
        decay = draw_log_uniform(rng, 0.001, 0.15)
        elapsed = TIMES[: int(8 * decay * RATE)]
        modes = np.sin(elapsed * rng.uniform(600, 28_000, (5, 1)).astype(np.float32)).sum(0)
        hiss = sig.lfilter([1], [1, -rng.uniform(-0.3, 0.98)], make_white_noise(rng, elapsed.size))
        envelope = np.exp(-elapsed / decay)
        impact = (normalize_rms(hiss) + modes * draw_choice(rng, {0: 1, 2: 1})) * envelope
        times = rng.integers(SAMPLE_COUNT, size=int(draw_log_uniform(rng, 4, 60)))
        starts = times if period is None else np.arange(times[0] % period, SAMPLE_COUNT, period)
        amplitudes = db_to_gain(rng.normal(0, rng.uniform(0, 8), starts.size))
        impact = (normalize_rms(impact) / impact.size**0.5).astype(np.float32)
        for start, amplitude in zip(starts, amplitudes, strict=True):
            sound[start : start + impact.size] += impact * amplitude
    background = _make_stationary_noise(rng) * db_to_gain(rng.uniform(-35, 0))
    return normalize_rms(sound[:SAMPLE_COUNT]) + background


def _make_modulation(rng: Random) -> np.ndarray:
    """Return a gain for each sample: sinusoidal, switching or random."""
    wave = np.sin(2 * np.pi * (draw_log_uniform(rng, 0.3, 20) * TIMES + rng.uniform()))
    kind = rng.integers(3)
    if kind == 0:
        return 1 + min(1, rng.uniform(0.4, 1.3)) * wave
    if kind == 1:
        return np.clip(wave * draw_log_uniform(rng, 3, 100), draw_log_uniform(rng, 0.003, 0.5), 1)
    return db_to_gain(make_random_curve(rng, draw_log_uniform(rng, 0.5, 15)) * rng.uniform(3, 12))


class SoundSampler:
    """Draws speech and noise from `material`, and from each talker's `studio_utterances`."""

    def __init__(
        self, material: Material, studio_utterances: Sequence[Sequence[np.ndarray]] = ()
    ) -> None:
        self._voices = [normalize_rms(speech) for speech in material.speech.values()]
        self._shortened_voices = [studio.shorten_pauses(voice) for voice in self._voices]
        self._talkers = np.array([material.talkers[path] for path in material.speech])
        self._studio_voices = [
            normalize_rms(np.concatenate(utterances)) for utterances in studio_utterances
        ]
        self._recordings = list(material.recordings.values())
        self.rooms = list(material.rooms.values())

    def draw_speech(self, rng: Random) -> np.ndarray:
        """Return speech at a random speed, pitch and equalisation, sometimes with a long pause."""
        kind = draw_choice(
            rng, {"plain": 68, "produced": 12, "studio": 20 if self._studio_voices else 0}
        )
        talker = rng.choice(np.unique(self._talkers))
        is_shortened = kind == "produced" and draw_bernoulli(rng, 0.7)
        voices = self._shortened_voices if is_shortened else self._voices
        voice = voices[rng.choice(np.flatnonzero(self._talkers == talker))]
        mean_shift_octaves = 0.02
        if kind == "studio":  # they are few, and mostly women
            voice = self._studio_voices[rng.integers(len(self._studio_voices))]
            mean_shift_octaves = rng.uniform(-0.3, 0.1)
        speed = 2 ** np.clip(rng.normal(mean_shift_octaves, 0.16), -0.55, 0.55)
        size = signals.select_source_size(speed)
        source = degradations.excerpt(voice, size, rng)
        if draw_bernoulli(rng, 0.6):
            source = signals.warp_time(source, rng)
        equaliser = make_random_equaliser(rng, rng.uniform(0, 2.1) ** 2)
        speech = signals.resample_to_example(source, equaliser)
        if draw_bernoulli(rng, 0.45):  # vary vowels and stresses, to prevent memorisation
            equalised = normalize_rms(apply_filter(speech, make_random_equaliser(rng, 5)))
            mix_fraction = np.clip(0.4 + 0.5 * make_random_curve(rng, rng.uniform(1, 5)), 0, 1)
            modulation = db_to_gain(2 * make_random_curve(rng, 3))
            speech = normalize_rms((speech + mix_fraction * (equalised - speech)) * modulation)
        if kind == "produced" or (kind == "studio" and draw_bernoulli(rng, 0.35)):
            speech = studio.apply_studio_processing(speech, rng)
        elif kind == "plain" and draw_bernoulli(rng, 0.3):  # only gated
            power = np.square(speech).reshape(-1, 256).mean(1) + 1e-12
            gains = 1 / (1 + draw_log_uniform(rng, 3e-4, 1e-2) / power)
            speech *= np.interp(np.arange(SAMPLE_COUNT), 256 * np.arange(power.size) + 128, gains)
        elif kind == "plain" and draw_bernoulli(rng, 0.12):
            # STOI may count a noise floor as speech.
            noise_floor = _make_stationary_noise(rng) * db_to_gain(rng.uniform(-48, -28))
            speech = normalize_rms(speech) + noise_floor
        if draw_bernoulli(rng, 0.25):
            pause_center, pause_half_width = rng.uniform(0, TIMES[-1]), rng.uniform(0.2, 1.7)
            speech *= np.clip((np.abs(TIMES - pause_center) - pause_half_width) / 0.06, 0, 1)
        return normalize_rms(speech)

    def _make_babble(self, talker_count: int, rng: Random) -> np.ndarray:
        size = signals.select_source_size(2 ** rng.normal(0, 0.12))
        spread_db = draw_choice(rng, {0: 3, 2: 1})
        babble = np.zeros(size, np.float32)
        for n in rng.integers(len(self._voices), size=talker_count):
            voice = degradations.excerpt(self._voices[n], size, rng)
            babble += voice * db_to_gain(rng.normal(0, spread_db))
        babble = signals.warp_time(babble, rng) if draw_bernoulli(rng, 0.5) else babble
        equaliser = make_random_equaliser(rng, rng.uniform(0, 2) ** 2)
        return signals.resample_to_example(babble, equaliser)

    def _draw_recorded_noise(self, rng: Random) -> np.ndarray:
        if not self._recordings:
            return _make_stationary_noise(rng)
        recording = self._recordings[rng.integers(len(self._recordings))]
        size = signals.select_source_size(2 ** rng.uniform(-1, 1))
        source = degradations.excerpt(recording, size, rng)
        equaliser = make_random_equaliser(rng, rng.uniform(0, 3) ** 2)
        return signals.resample_to_example(source, equaliser)

    def _make_speech_shaped_noise(self, rng: Random) -> np.ndarray:
        gains = ndimage.uniform_filter1d(np.abs(fft.rfft(self._make_babble(3, rng))), 300)
        return normalize_rms(apply_filter(make_white_noise(rng), gains))

    def _draw_non_speech_noise(self, rng: Random) -> np.ndarray:
        weights: dict[Callable[[Random], np.ndarray], float] = {
            self._draw_recorded_noise: 8,
            _make_stationary_noise: 4,
            self._make_speech_shaped_noise: 2,
            _make_impacts: 3,
            _make_tonal_noise: 2,
            _make_music: 2,
        }
        make_noise = draw_choice(rng, weights)
        noise = make_noise(rng)
        is_stationary = make_noise in (_make_stationary_noise, self._make_speech_shaped_noise)
        if draw_bernoulli(rng, 0.35 if is_stationary else 0.12):
            noise = noise * _make_modulation(rng)
        if make_noise in (_make_impacts, _make_music) and draw_bernoulli(rng, 0.5):
            noise = signals.add_reverberation(noise, self.rooms, rng)
        return normalize_rms(noise)

    def draw_noise(self, rng: Random) -> tuple[np.ndarray, int]:
        """Return a noise, and the number of talkers in it."""
        if draw_bernoulli(rng, 0.88):
            talker_count = round(draw_log_uniform(rng, 4, 18))
        else:
            talker_count = int(rng.integers(1, 4))
        if draw_bernoulli(rng, 0.4):
            noise = self._make_babble(talker_count, rng)
        else:
            noise, talker_count = self._draw_non_speech_noise(rng), 0
        if talker_count and draw_bernoulli(rng, 0.35):
            noise = signals.add_reverberation(noise, self.rooms, rng)
        for _ in range(draw_choice(rng, {0: 7, 1: 2.5, 2: 0.5})):
            noise = noise + self._draw_non_speech_noise(rng) * db_to_gain(rng.uniform(-18, 0))
        if draw_bernoulli(rng, 0.1 if talker_count else 0.3):
            curve = make_random_curve(rng, draw_log_uniform(rng, 0.3, 3))
            noise = noise * db_to_gain(curve * rng.uniform(1, 5))
        return normalize_rms(noise), talker_count
