"""NI-STOI's mean on clean speech, noise and babble: `python -m train.ni_stoi_scale DATA`.

It takes the first utterance of each LibriSpeech talker, at -26 dBFS.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from jaxstoi import ni_stoi
from jaxstoi.degradations import mix, speech_shaped_noise
from train.material import RATE, read_audio

_RMS = 10 ** (-26 / 20)


def _make_conditions(
    clean: np.ndarray, other_talkers: list[np.ndarray], noise: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
    """Return each degraded version of `clean`, and its reference for silence removal."""
    times = np.arange(clean.size) / RATE
    noise, *other_talkers = (np.resize(signal, clean.size) for signal in (noise, *other_talkers))
    muted = np.where(times < times[-1] / 3, clean, 0)
    return {
        "clean": (clean, clean),
        **{f"{snr} dB SNR": (mix(clean, noise, snr), clean) for snr in (10, 0, -5, -10)},
        **{f"{db} dB down": (clean * 10 ** (-db / 20), clean) for db in (20, 40, 60, 80)},
        "noise": (noise, clean),
        "babble": (np.sum(other_talkers, 0), clean),
        "modulated noise": (noise * (1 + np.sin(2 * np.pi * 4 * times)), clean),
        "competing talker": (mix(clean, other_talkers[0], 0), clean),
        "backwards": (clean[::-1], None),
        "muted, with a reference": (muted, clean),
        "muted, without a reference": (muted, None),
    }


def compute_mean_scores(data: Path, every: int = 1) -> pd.Series:
    """Return each condition's mean NI-STOI over one in `every` of the talkers in `data`."""
    directories = sorted(data.glob("speech/ls*"))[::every]
    talkers = [x * _RMS / x.std() for x in (read_audio(min(f.glob("*.flac"))) for f in directories)]
    noise = speech_shaped_noise(np.concatenate(talkers[::8]), np.random.default_rng(0))
    noise *= _RMS / noise.std()
    rows = []
    for index, clean in enumerate(talkers):
        other_talkers = [talkers[index - step] for step in range(1, 9)]
        pairs = _make_conditions(clean, other_talkers, noise[997 * index :]).items()
        rows.append({name: float(ni_stoi(y, RATE, reference=x)) for name, (y, x) in pairs})
    return pd.DataFrame(rows).mean(skipna=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/")
    print(compute_mean_scores(parser.parse_args().data).round(2).to_string())


if __name__ == "__main__":
    main()
