"""Rebuild the model-labelled test, without Whisper: `python -m train.recogniser_test DATA DIR`.

The labels count the words that a speech recogniser, not people, got right. See train/label.py.
"""

import argparse
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from train import stimuli
from train.material import Material

_VALIDATION_MODULUS = 8  # one in this many training talkers is held out


def write_audio(
    rows: pd.DataFrame, materials: dict[str, Material], directory: Path
) -> pd.DataFrame:
    """Write the audio of `rows` to `directory`, and return `rows` with the relative paths."""
    for role in ("reference", "degraded"):
        (directory / role).mkdir(parents=True, exist_ok=True)
        rows = rows.assign(**{role: [f"{role}/{seed}.flac" for seed in rows["seed"]]})
    for row in rows.itertuples():
        signals = stimuli.render_stimulus(row, materials[row.split])
        for path, signal in zip((row.reference, row.degraded), signals, strict=True):
            soundfile.write(directory / path, signal, row.rate)
    return rows


def write_dataset(data: Path, directory: Path) -> Path:
    """Write the audio and a manifest to `directory`, unless it has one, and return its path."""
    manifest = directory / "manifest.csv"
    if manifest.exists():
        return manifest
    materials = {split: Material.load(data, split) for split in ("train", "test")}
    rows = write_audio(pd.read_csv(stimuli.LABELS_PATH), materials, directory)
    is_held_out = rows["talker"].map(
        lambda name: zlib.crc32(name.encode()) % _VALIDATION_MODULUS == 0
    )
    rows["split"] = np.where((rows["split"] == "train") & is_held_out, "validation", rows["split"])
    snr_ranges = (rows["snr_db"] // 5 * 5).map(" from {:+.0f} dB".format, na_action="ignore")
    rows["condition"] = rows["system"] + snr_ranges.fillna("")
    rows.drop(columns=["path", "start", "stop"]).to_csv(manifest, index=False)
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/ and noise/")
    parser.add_argument("directory", type=Path, help="for the audio and its manifest: 0.7 GB")
    arguments = parser.parse_args()
    print(write_dataset(arguments.data, arguments.directory))


if __name__ == "__main__":
    main()
