"""Run by test_devices.py in a new process with two CPU devices, which simulate GPUs."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxstoi
from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.engine import devices
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.measure import Measure, Result
from jaxstoi.engine.runtime import is_jax_initialized
from jaxstoi.metrics.whisper import encoder

# Loading a model does not initialise JAX's backend. Later calls get weights on the device.
encoder.DEFAULT_SOURCE = sys.argv[1]
encoder_name = encoder.EncoderName.from_source(sys.argv[1])
encoder_name.validate_checksum()
jaxstoi.WhisperEncoder.default()
jaxstoi.AVIntell.default()
assert not is_jax_initialized()
assert jax.device_count() == 2
assert is_jax_initialized()
for load in (jaxstoi.WhisperEncoder.default, encoder_name.load):
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(load()))


def score_clip(clip, params, sample_rate):
    value = jnp.sort(clip.signals["degraded"])[100]
    return Result({"rank": value}, {"rank": jnp.int32(0)}, {})


def score_batch(signals):
    return score_arrays(measure, {"degraded": signals}, 8000).values["rank"]


measure = Measure({"rank": "degraded"}, score_clip, ("degraded",))
# This memory fits 8 items of 1 s in a batch.
layout = devices.build_accelerator_layout(tuple(jax.devices()), memory=2e8)
devices.get_local_layout = lambda: layout
signals = np.random.default_rng(0).normal(size=(16, 4, 8000)).astype(np.float32)
auto, explicit = (
    NamedSharding(jax.make_mesh((2,), ("items",), (axis_type,)), PartitionSpec("items"))
    for axis_type in (AxisType.Auto, AxisType.Explicit)
)
for argument, options, has_loop in [
    (signals, {}, True),
    (signals, {"in_shardings": auto}, True),
    (jax.device_put(signals, explicit), {}, True),
    (jax.device_put(signals, auto), {}, False),
]:
    with for_cpu(False):
        program = jax.jit(score_batch, **options).lower(argument).compile()
    assert (" while(" in program.as_text()) == has_loop, (argument.shape, options)
    assert "all-gather" not in program.as_text()
    np.testing.assert_array_equal(program(argument), np.sort(signals)[..., 100])
