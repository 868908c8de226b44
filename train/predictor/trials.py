"""The test signals of `assess`, each with its true and predicted scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.signal import resample_poly

import jaxstoi
from jaxstoi import degradations
from jaxstoi.engine.threads import thread_map
from train.material import RATE, Material
from train.predictor import artifacts
from train.predictor.codecs import transcode_with_ffmpeg

Speech = Mapping[str, np.ndarray]

METRICS = ("stoi", "estoi", "predicted_stoi", "predicted_estoi")
_BABBLE_NOISES = ("babble", "babble_mixed", "restaurant")
_NOISE_ONLY_COUNT = 50
_RNNOISE_DELAY = 960  # samples at 48 kHz


def score_pairs(
    references: Iterable[np.ndarray],
    signals: Iterable[np.ndarray],
    model: jaxstoi.StoiPredictor | None,
    metrics: Sequence[str] = METRICS,
) -> pd.DataFrame:
    """Return `metrics` for `signals` against `references`, without alignment."""
    options = {"sample_rate": RATE, "metrics": metrics, "model": model, "align": "never"}
    return jaxstoi.score(list(signals), reference=list(references), **options)


def make_mixtures(
    speech: Speech,
    material: Material,
    count: int,
    snrs_db: tuple[float, float] = (-12, 20),
    room_probability: float = 0.25,
) -> tuple[pd.DataFrame, list[np.ndarray], list[np.ndarray]]:
    """Return the conditions, dry references and mixtures of `count` utterances of `speech`."""
    rng, rows, references, signals = np.random.RandomState(0), [], [], []
    for index in range(count):
        name, clean = list(speech.items())[index % len(speech)]
        noise = rng.choice([*material.recordings, "babble"])
        room = rng.choice(list(material.rooms)) if rng.uniform() < room_probability else ""
        target = degradations.reverberate(clean, material.rooms[room]) if room else clean
        masker = material.noise(noise, clean.size, name, rng)
        snr_db = rng.uniform(*snrs_db)
        references.append(clean)
        signals.append(degradations.mix(target, masker, snr_db))
        attributes = {"babble": noise in _BABBLE_NOISES, "room": bool(room), "name": name}
        rows.append(attributes | {"condition": noise + room, "snr_db": snr_db})
    return pd.DataFrame(rows), references, signals


def run_rnnoise(noisy: np.ndarray) -> np.ndarray:
    """Enhance `noisy` with RNNoise (Valin 2018), which training never uses, without its delay."""
    from pyrnnoise import rnnoise as library

    upsampled = resample_poly(noisy * (0.5 / np.abs(noisy).max()), 3, 1)
    padded = np.pad(upsampled, (0, _RNNOISE_DELAY + -upsampled.size % library.FRAME_SIZE))
    state, frames = library.create(), padded.reshape(-1, library.FRAME_SIZE)
    output = np.concatenate([library.process_mono_frame(state, frame)[0] for frame in frames])
    library.destroy(state)
    return resample_poly(output[_RNNOISE_DELAY:][: upsampled.size] / 2**15, 1, 3)


def score_enhancer(
    speech: Speech,
    material: Material,
    count: int,
    enhancer: Callable[[np.ndarray], np.ndarray],
    model: jaxstoi.StoiPredictor | None,
) -> pd.DataFrame:
    """Score `enhancer` on `count` mixtures at -10 to 15 dB, with its true and predicted gain."""
    _, references, signals = make_mixtures(speech, material, count, (-10, 15), room_probability=0)
    input_scores = score_pairs(references, signals, model)
    output_scores = score_pairs(references, thread_map(enhancer, signals, ordered=True), model)
    gains = output_scores[list(METRICS)] - input_scores[list(METRICS)]
    return output_scores.assign(gain=gains["stoi"], predicted_gain=gains["predicted_stoi"])


def _add_transient(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = int(RATE * rng.choice([0.01, 0.025, 0.05, 0.1, 0.1]))
    start = rng.integers(speech.size - size)
    transient = artifacts.make_transient(size, RATE, rng) * speech.std() * 10 ** (45 / 20)
    return (speech + np.pad(transient, (start, speech.size - size - start))) / 200


def _shuffle_blocks(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = int(0.06 * RATE)
    blocks = speech[: speech.size // size * size].reshape(-1, size)
    return np.resize(rng.permutation(blocks), speech.size)


ARTIFACTS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "Clean": lambda speech, _: speech,
    "With a bump": _add_transient,
    "Backwards": lambda speech, _: speech[::-1],
    "Shuffled": _shuffle_blocks,
    "Opus at 6 kb/s": lambda speech, _: transcode_with_ffmpeg(speech, RATE, "libopus", 6000),
}


def score_artifacts(
    voices: Sequence[np.ndarray], model: jaxstoi.StoiPredictor | None
) -> dict[str, pd.DataFrame]:
    """Return the scores of `voices` with each of `ARTIFACTS`."""
    rng = np.random.default_rng(0)
    return {
        name: score_pairs(voices, (add_artifact(voice, rng) for voice in voices), model)
        for name, add_artifact in ARTIFACTS.items()
    }


def generate_noise_only(material: Material) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yield the name and some 5 s excerpts of each noise in `material`, without a target."""
    rng, size, voices = np.random.RandomState(1), 5 * RATE, list(material.speech.values())
    for talker_count in (4, 6, 8):
        talker_sets = (
            rng.permutation(len(voices))[:talker_count] for _ in range(_NOISE_ONLY_COUNT)
        )
        yield (
            f"{talker_count} talkers",
            [
                degradations.babble([voices[n] for n in talker_set], size, rng)
                for talker_set in talker_sets
            ],
        )
    for name in (*material.recordings, "speech_shaped", "modulated"):
        yield name, [material.noise(name, size, "", rng) for _ in range(_NOISE_ONLY_COUNT)]
