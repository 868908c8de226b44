"""Training AVIntell on a listening test: its batches, its loss and its validation."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxstoi.engine.devices import get_local_layout
from jaxstoi.evaluation.statistics import compute_correlation
from jaxstoi.metrics.avintell import packing
from jaxstoi.metrics.avintell.config import MOSA, NetworkConfig
from jaxstoi.metrics.avintell.host import score_blocks
from jaxstoi.metrics.avintell.network import AVIntell
from jaxstoi.metrics.avintell.spectrogram import HOP
from jaxstoi.metrics.avintell.summary import summarize_spans
from jaxstoi.metrics.avintell.utterances import UtteranceBlock
from jaxstoi.training.steps import Weights, Workers
from jaxstoi.training.store import UtteranceStore

_UTTERANCES_PER_ROW = 4  # fewer leave more padding, and more make the recurrence slow
_MIN_SUMMARY_COUNT = 1000  # for fitting the standardisation


class _Row(NamedTuple):
    members: list[tuple[int, int]]  # each utterance's recording index and first sample
    dropout_seed: int


@dataclasses.dataclass(frozen=True)
class _SquaredError:
    config: NetworkConfig

    def __call__(
        self, weights: Weights, batch: tuple[packing.PackedRows, jax.Array, jax.Array]
    ) -> jax.Array:
        """Return the sum of squared errors of `weights` over the utterances in `batch`."""
        rows, labels, seeds = batch
        model, keys = AVIntell.from_arrays(self.config, weights), jax.vmap(jax.random.key)(seeds)
        scores, is_valid = model(rows.signals, rows.span_ids, rows.covariates, rows.features, keys)
        slots = jnp.arange(labels.shape[1], dtype=jnp.int32)
        is_in_utterance = (rows.utterance_indices[..., None] == slots[None, None]) & is_valid[
            ..., None
        ]
        frame_counts = is_in_utterance.sum(1)
        errors = jnp.where(is_in_utterance, scores[..., None] - labels[:, None], 0)
        frame_weights = 1 / jnp.maximum(frame_counts, 1).astype(errors.dtype)
        loss = jnp.square(errors.sum(1) * frame_weights).sum()
        if self.config.preset == MOSA:  # it adds a frame-level loss, with equal weight
            return (loss + (jnp.square(errors).sum(1) * frame_weights).sum()) / 2
        return loss


@functools.partial(jax.jit, static_argnums=0)
def _summarize_rows(config: NetworkConfig, rows: packing.PackedRows) -> tuple[jax.Array, jax.Array]:
    """Return the summary at each frame of `rows`, and a mask of the frames that start a span."""
    powers, is_valid = config.compute_powers(rows.signals, rows.span_ids)
    is_span_start = jnp.diff(rows.span_ids, prepend=-1) != 0
    return summarize_spans(config, powers, rows.span_ids, rows.features), is_valid & is_span_start


class ListeningTask:
    """A `Task` whose batches are packed rows that hold about `batch_size` utterances."""

    def __init__(
        self,
        store: UtteranceStore,
        labels: np.ndarray,
        splits: np.ndarray,
        batch_size: int,
        seed: int,
        workers: Workers,
    ) -> None:
        self._store, self._labels, self._seed = store, labels, seed
        self._config, self.loss = store.config, _SquaredError(store.config)
        self._training_indices = np.flatnonzero(splits == "train")
        self._validation_indices = np.flatnonzero(splits == "validation")
        self.example_count = self._training_indices.size

        lengths = store.lengths[self._training_indices]
        spans = np.array([packing.count_packed_frames(self._config, length) for length in lengths])
        batch_size = min(batch_size, self.example_count)
        min_per_row = math.ceil(spans.max() / spans.mean())
        if self._config.fixed_length:
            target_per_row = 1
        else:
            target_per_row = min(batch_size // workers.count, _UTTERANCES_PER_ROW)
        utterances_per_row = min(max(target_per_row, min_per_row), batch_size)
        self._rows_per_batch = workers.round_up_row_count(-(-batch_size // utterances_per_row))
        self._frames_per_row = int(
            max(spans.max(), utterances_per_row * spans.mean() + spans.std())
        )
        self._slots_per_row = self._frames_per_row // (spans.min() - 1)

    def make_batches(self, epoch: int) -> list[list[_Row]]:
        """Shuffle the training utterances for `epoch`, and pack them into batches of rows."""
        rng = np.random.RandomState([self._seed, epoch])
        indices = rng.permutation(self._training_indices)
        # A shift within the hop gives other frames of the same stimulus.
        starts = rng.randint(1 if self._config.fixed_length else HOP, size=indices.size)
        members = (
            (
                packing.count_packed_frames(self._config, self._store.lengths[index] - start),
                (index, start),
            )
            for index, start in zip(indices.tolist(), starts.tolist(), strict=True)
        )
        packed = [[m for _, m in row] for row in packing.pack_rows(members, self._frames_per_row)]
        row_count = self._rows_per_batch
        packed += [[]] * (-len(packed) % row_count)
        rows = [_Row(row, rng.randint(2**31 - 1)) for row in packed]
        return [rows[start : start + row_count] for start in range(0, len(rows), row_count)]

    def load_rows(self, rows: Sequence[_Row]) -> tuple[packing.PackedRows, np.ndarray, np.ndarray]:
        """Return the network's input for `rows`, labels (rows, slots) and dropout seeds (rows,)."""
        utterances = [[self._store.read_utterance(*m) for m in row.members] for row in rows]
        labels = np.zeros((len(rows), self._slots_per_row), np.float32)
        for row_labels, row in zip(labels, rows, strict=True):
            row_labels[: len(row.members)] = [self._labels[index] for index, _ in row.members]
        seeds = np.array([row.dropout_seed for row in rows], np.uint32)
        return packing.fill_rows(self._config, utterances, self._frames_per_row), labels, seeds

    def compute_summaries(self) -> np.ndarray:
        """Return the summaries of the first training utterances, before standardisation."""
        batches, blocks = iter(self.make_batches(0)), list[np.ndarray]()
        while sum(map(len, blocks)) < _MIN_SUMMARY_COUNT and (rows := next(batches, None)):
            inputs = self.load_rows(rows)[0]
            summaries, is_span_start = jax.device_get(_summarize_rows(self._config, inputs))
            blocks.append(summaries[is_span_start])
        return np.concatenate(blocks)

    def predict_scores(self, weights: Weights, indices: np.ndarray) -> np.ndarray:
        """Return the scores of `weights` for the recordings `indices`, gathered from all hosts."""
        shard = range(jax.process_index(), len(indices), jax.process_count())
        blocks = (
            (n, UtteranceBlock(self._store.read_utterance(indices[n]), slice(None))) for n in shard
        )
        model = AVIntell.from_arrays(self._config, weights)
        scores = np.zeros(len(indices), np.float32)
        scores[shard] = score_blocks((model, None), blocks, len(indices), get_local_layout())[shard]
        return multihost_utils.process_allgather(scores).sum(0)

    def validate_weights(self, weights: Weights) -> dict[str, float]:
        """Return the MSE and LCC of `weights` on the validation rows."""
        scores = self.predict_scores(weights, self._validation_indices)
        labels = self._labels[self._validation_indices]
        return {
            "validation_loss": float(np.mean((scores - labels) ** 2)),
            "validation_lcc": float(compute_correlation(scores.astype(float), labels)),
        }
