"""Regenerate the shipped speech model: `python -m train.speech_model CLEAN_SPEECH_DIRECTORY`.

docs/weights.md lists the recordings that the shipped one is fitted on.
"""

import argparse
from pathlib import Path

from jaxstoi.training.speech_model import fit_files

ASSET_PATH = Path(__file__).parents[1] / "jaxstoi" / "assets" / "speech_model.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a directory of clean speech")
    parser.add_argument("-o", "--output", type=Path, default=ASSET_PATH)
    arguments = parser.parse_args()
    model = fit_files([arguments.speech], components=1, progress=True)
    model.save(arguments.output)
    print("Leading eigenvalues:", model.eigenvalues[:3])


if __name__ == "__main__":
    main()
