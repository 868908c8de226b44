"""Choose `whisper_similarity`'s layer and pooling: `python -m train.whisper_layers MANIFEST`.

It prints the LCC of each choice with the listeners' scores, on the rows whose `split` is train.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from jaxstoi import WhisperEncoder
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.threads import thread_map
from jaxstoi.metrics.whisper.encoder import HOP
from jaxstoi.metrics.whisper.similarity import compare_frames
from train.material import read_audio

_PADDING_MULTIPLE = 16 * HOP
_compare_frames = cached_jit()(compare_frames)


def _compute_pooled_scores(
    encoder: WhisperEncoder, paths: list[Path]
) -> dict[tuple[str, int], float]:
    """Return the similarity of the two files in `paths` for each pooling and layer of `encoder`."""
    pair = np.stack([read_audio(path) for path in paths])
    padded, length = (
        np.pad(pair, ((0, 0), (0, -pair.shape[1] % _PADDING_MULTIPLE))),
        np.int32(pair.shape[1]),
    )
    cosines, energies = jax.device_get(_compare_frames(encoder, padded, length))
    energies = energies / energies.max()
    poolings = {f"within {db} dB": energies > 10 ** (-db / 10) for db in (20, 30, 40, 50)}
    poolings |= {"all frames": np.arange(energies.size) * HOP < length, "by level": energies**0.5}
    return {
        (name, layer): np.average(layer_cosines, weights=weights)
        for name, weights in poolings.items()
        for layer, layer_cosines in enumerate(cosines, 1)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", type=WhisperEncoder.load, default="base")
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.manifest).query("split == 'train'").reset_index()
    pairs = (arguments.manifest.parent / rows[["reference", "degraded"]]).to_numpy()
    scores = thread_map(
        lambda paths: _compute_pooled_scores(arguments.model, paths), pairs, ordered=True
    )
    correlations = pd.DataFrame(scores).corrwith(rows["score"])
    print(pd.Series(correlations.to_dict()).unstack().round(3).to_string())


if __name__ == "__main__":
    main()
