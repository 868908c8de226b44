"""Training examples: the network's input, and the true STOI and ESTOI of each time step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.numerics import compute_peak
from jaxstoi.dsp.resample import RATE
from jaxstoi.dsp.segments import SEGMENT_FRAMES
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.threads import thread_map
from jaxstoi.metrics.stoi import predictor_network as network
from jaxstoi.metrics.stoi.front_end import FrontEnd, remove_silence
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.stoi import ESTOI, STOI
from train.predictor import chains
from train.predictor.networks import Network
from train.predictor.signals import SAMPLE_COUNT, Random, draw_bernoulli
from train.predictor.sounds import SoundSampler

_STEP_COUNT = SAMPLE_COUNT // HOP // network.STEP_FRAMES
_PAIRS_PER_SCENE, _ITEMS_PER_TASK = 10, 20


class Example(NamedTuple):
    features: network.Features
    step_count: np.ndarray | jax.Array  # without padding
    targets: network.StepEstimates  # each of STOI's segments belongs to the step nearest its middle
    scores: np.ndarray | jax.Array  # STOI and ESTOI


def _build_front_end(length: jax.Array, **signals: jax.Array) -> FrontEnd:
    peaks = {role: compute_peak(signal) for role, signal in signals.items()}
    return remove_silence(signals, peaks, length, RATE, is_looped=True)


@cached_jit()
def label_pair(pair: chains.Pair, length: jax.Array) -> Example:
    """Label the first `length` samples of `pair`, at 10 kHz. With no score, it has no steps."""
    intrusive_front_end = _build_front_end(length, reference=pair.reference, degraded=pair.degraded)
    exact = Scorer((STOI, ESTOI), with_maps=True).score_item(intrusive_front_end, None)
    stoi, estoi, seconds = (exact.extras[n] for n in ("stoi_map", "estoi_map", "stoi_seconds"))
    speech = _build_front_end(length, degraded=pair.recorded)("degraded", True)
    is_valid = jnp.isfinite(seconds)

    kept_frames = jnp.where(
        jnp.arange(speech.kept_indices.size) < speech.frame_count, speech.kept_indices, SAMPLE_COUNT
    )
    frames = jnp.searchsorted(kept_frames, seconds * (RATE / HOP) - 1, method="compare_all")
    step_count = (speech.frame_count - 1) // network.STEP_FRAMES
    nearest_steps = jnp.minimum(frames // network.STEP_FRAMES, step_count - 1)
    assignment = jax.nn.one_hot(nearest_steps, _STEP_COUNT).T * is_valid[None]
    values = jnp.nan_to_num(jnp.vstack([stoi, estoi.mean(0)])).T
    counts = assignment.sum(1)
    targets = (
        jnp.where(pair.has_speech, counts, 0) / network.STEP_FRAMES,
        assignment @ values / jnp.maximum(counts, 1)[:, None],
    )
    return Example(
        jax.tree.map(
            jnp.float16, network.compute_features(speech, 0, _STEP_COUNT * network.STEP_FRAMES)
        ),
        jnp.where(is_valid.any() & (speech.frame_count > SEGMENT_FRAMES), step_count, 0),
        network.StepEstimates(*targets),
        jnp.stack(list(exact.values.values())),
    )


def _draw_example(
    scenes: Sequence[chains.Scene], enhancers: Mapping[Network, float], rng: Random
) -> Example:
    pair = chains.draw_pair(scenes, enhancers, rng)
    is_cropped = draw_bernoulli(rng, 0.1)
    length = rng.integers(SAMPLE_COUNT // 6, SAMPLE_COUNT) if is_cropped else SAMPLE_COUNT
    example = jax.tree.map(np.array, label_pair(pair, np.int32(length)))
    if not example.step_count:
        return _draw_example(scenes, enhancers, rng)
    # Simulate a longer recording that is up to 12 dB louder elsewhere.
    if draw_bernoulli(rng, 0.2):
        example.features.spectral_envelope[:] -= rng.uniform(0, 0.8)
    return example


def _draw_in_parallel[Item](
    draw_item: Callable[[Random], Item], count: int, rng: Random
) -> list[Item]:
    """Call `draw_item` `count` times on all cores. The result does not depend on their number."""

    def run_task(task_rng: Random) -> list[Item]:
        return [draw_item(task_rng) for _ in range(_ITEMS_PER_TASK)]

    tasks = thread_map(run_task, rng.spawn(-(-count // _ITEMS_PER_TASK)), ordered=True)
    return [item for task in tasks for item in task][:count]


def draw_examples(
    sampler: SoundSampler, enhancers: Mapping[Network, float], count: int, rng: Random
) -> list[Example]:
    """Return `count` labelled examples from `sampler`. `enhancers` maps to sampling weights."""
    scene_count = -(-count // _PAIRS_PER_SCENE)
    scenes = _draw_in_parallel(functools.partial(chains.Scene.draw, sampler), scene_count, rng)
    return _draw_in_parallel(functools.partial(_draw_example, scenes, enhancers), count, rng)
