"""The corpora that the journals and tables in `stored/` were made from."""

from pathlib import Path

import numpy as np
import soundfile

EXAMPLES = Path(__file__).parents[2] / "examples"


def write_corpus():
    """Write clean/, noisy/ and ours/ in the working directory, with one failure of each kind."""
    clean, noisy, enhanced = (
        soundfile.read(EXAMPLES / name / "synthetic_garden.flac")[0]
        for name in ("clean", "noisy", "enhanced")
    )
    signals = {}
    for index in range(9):
        span = slice(4000 * index, 4000 * index + 30000)
        for directory, signal in {"clean": clean, "noisy": noisy, "ours": enhanced}.items():
            signals[f"{directory}/u{index}.wav"] = signal[span]
    signals["ours/u1.wav"] = signals["ours/u1.wav"][:25000]
    signals["ours/u2.wav"] = np.zeros(30000)
    signals["clean/u3.wav"] = np.zeros(30000)
    signals["clean/u4.wav"] = np.tile(signals["clean/u4.wav"][:, None], 2)
    del signals["ours/u5.wav"]
    for name, signal in signals.items():
        Path(name).parent.mkdir(exist_ok=True)
        soundfile.write(name, signal, 16000)
    Path("ours/u6.wav").write_bytes(b"not audio")


def write_late_corpus():
    """Write clean/ and late/ in the working directory, with lags of 0, 32, 1 and 0 ms."""
    for directory, name in {"clean": "clean", "late": "noisy"}.items():
        signal = soundfile.read(EXAMPLES / name / "synthetic_garden.flac")[0][:30000]
        Path(directory).mkdir()
        for index, lag in enumerate([0, 512, 16, 0]):
            shifted = np.roll(signal, lag) if directory == "late" else signal
            soundfile.write(f"{directory}/u{index}.wav", shifted, 16000)
