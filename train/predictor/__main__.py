"""Train the weights of `predict_stoi`: `python -m train.predictor DATA WORK`.

Examples are mixed and labelled on the fly. A stopped run resumes from its last complete epoch.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

from jaxstoi.io.checksums import hash_arrays
from jaxstoi.metrics.stoi.predictor_model import StoiPredictor
from jaxstoi.training.checkpoints import Checkpoints
from jaxstoi.training.loop import Schedule, fit_weights
from jaxstoi.training.steps import Workers
from train.material import Material, read_voices
from train.predictor import networks
from train.predictor.sounds import SoundSampler
from train.predictor.task import PredictorTask, initialize_weights, select_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a directory with speech/, and optionally noise/ and rir/"
    )
    parser.add_argument("work", type=Path, help="a directory for this run")
    parser.add_argument("-o", "--output", type=Path, help="by default in WORK")
    parser.add_argument("--voices", type=Path, help="the output of train.predictor.voices")
    parser.add_argument("--dtln", type=Path, help="a directory with DTLN's two ONNX files")
    parser.add_argument("--start", type=StoiPredictor.load, help="a model to fine-tune")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--examples", type=int, default=36_000, help="per epoch; 0.1 MB each")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="the peak value")
    parser.add_argument("--enhancer-steps", type=int, default=600, help="for each of three")
    arguments = parser.parse_args()

    material, work = Material.load(arguments.data, "train"), arguments.work
    studio_utterances = (
        [*read_voices(arguments.voices / "train").values()] if arguments.voices else []
    )
    pretrained_weights = arguments.start.arrays if arguments.start else {}
    output = arguments.output or work / "stoi_predictor.safetensors"
    for directory in (work, output.parent):
        directory.mkdir(parents=True, exist_ok=True)
    inputs = [material.speech, material.recordings, material.rooms, pretrained_weights]
    arrays = itertools.chain(*(group.values() for group in inputs), *studio_utterances)
    sizes = arguments.epochs, arguments.examples, arguments.enhancer_steps, bool(arguments.dtln)
    settings = f"{sizes} at {arguments.learning_rate} from {hash_arrays(*arrays)}"
    if (settings_path := work / "settings.txt").exists() and settings_path.read_text() != settings:
        parser.error(f"{work} holds a run with other data or settings: choose another directory")
    settings_path.write_text(settings)

    sampler = SoundSampler(select_split(material, is_validation=False), studio_utterances)
    workers = Workers()
    enhancers = dict.fromkeys(
        networks.load_or_train_enhancers(sampler, arguments.enhancer_steps, work), 1
    )
    enhancers |= {networks.load_dtln(arguments.dtln): 2} if arguments.dtln else {}
    # The seed depends on the pretrained weights, so that fine-tuning sees new examples.
    seed = int(hash_arrays(*pretrained_weights.values()), 16)
    validation_sampler = SoundSampler(select_split(material, is_validation=True))
    task = PredictorTask(sampler, validation_sampler, enhancers, arguments.examples, seed, workers)
    weights = initialize_weights(np.random.default_rng(0), pretrained_weights)
    schedule = Schedule(
        arguments.epochs,
        arguments.learning_rate,
        is_annealed=True,
        weight_decay=0.15,
        max_gradient_norm=1.0,
        uses_muon=True,
    )
    with Checkpoints(work / "checkpoints") as checkpoints:
        epoch_results = fit_weights(task, weights, schedule, workers, checkpoints, progress=True)
        for best_weights, history in epoch_results:
            statistics = (f"{name} {value:.4g}" for name, value in history[-1].items())
            print(", ".join(statistics), flush=True)
            StoiPredictor(best_weights).save(output)


if __name__ == "__main__":
    main()
