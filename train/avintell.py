"""Regenerate the shipped AVIntell weights: `python -m train.avintell DATA WORK`.

They are trained on the model-labelled test, and so predict a speech recogniser, not people. A
stopped run resumes from its last checkpoint.
"""

import argparse
from pathlib import Path

import numpy as np

import jaxstoi
from jaxstoi.io import weights
from train.distillation import add_distilled_rows
from train.recogniser_test import write_dataset

ASSET_PATH = Path(__file__).parents[1] / "jaxstoi" / "assets" / "avintell.safetensors"
_STAGES = {
    "run": {"epochs": 10, "learning_rate": 1e-3},
    "refinement": {"epochs": 10, "learning_rate": 4e-4},
    "distillation": {"epochs": 3, "learning_rate": 4e-4},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/ and noise/")
    parser.add_argument("work", type=Path, help="a directory for the test and the run: 7 GB")
    parser.add_argument("-o", "--output", type=Path, default=ASSET_PATH)
    arguments = parser.parse_args()
    manifest, model = write_dataset(arguments.data, arguments.work), None
    for seed, (name, settings) in enumerate(_STAGES.items()):
        if name == "distillation":
            manifest = add_distilled_rows(arguments.data, manifest, model)
        options = {"batch_size": 16, "seed": seed, "resume": True, "progress": True} | settings
        run = jaxstoi.train(manifest, arguments.work / name, init=model, **options)
        model = run.model
    float16_arrays = {
        name: np.asarray(array, np.float16) for name, array in run.model.get_arrays().items()
    }
    weights.save_weights(
        arguments.output, jaxstoi.AVIntell.kind, float16_arrays, run.model.get_settings()
    )
    print(run.results.round(4).to_string(index=False))


if __name__ == "__main__":
    main()
