"""Run on two devices by test_losses.py: each way to shard a step gives the unsharded update."""

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstoi
from jaxstoi.dsp.synthetic import generate_syllables

rng = np.random.default_rng(0)
clean = (
    (generate_syllables(4, rng) + rng.normal(scale=0.003, size=64000))
    .reshape(4, -1)
    .astype(np.float32)
)
noisy = clean + rng.normal(scale=0.01, size=clean.shape).astype(np.float32)
batch = clean, noisy, np.array([14000, 16000, 14000, 16000])
# Every item has a score, so all shards have equal weights in the mean.
assert np.isfinite(jaxstoi.stoi(clean, noisy, 16000, lengths=batch[2])).all()
weights = {"tilt": np.float32(0.5), "model": jaxstoi.SpeechModel.default()}
optimizer = optax.sgd(1.0)


def compute_loss(weights, clean, noisy, lengths):
    output = noisy + weights["tilt"] * noisy**2 * 30
    non_intrusive_loss = jaxstoi.ni_stoi_loss(
        output, 16000, lengths=lengths, model=weights["model"]
    )
    return jaxstoi.stoi_loss(clean, output, 16000, lengths=lengths) + non_intrusive_loss


def compute_updates(loss_function, batch):
    @jax.jit
    def run_step(weights, batch):
        gradients = jax.grad(loss_function)(weights, *batch)
        return optimizer.update(gradients, optimizer.init(weights))[0]

    return jax.tree.leaves(run_step(weights, batch))


def compute_mapped_loss(*arguments):
    def compute_mean_loss(*shard_arguments):
        return jax.lax.pmean(compute_loss(*shard_arguments), "items")

    in_specs = P(), *[P("items")] * 3
    return jax.shard_map(compute_mean_loss, in_specs=in_specs, out_specs=P())(*arguments)


expected = compute_updates(compute_loss, batch)
assert abs(expected[-1]) > 1e-4
for axis_type, function in [
    (AxisType.Auto, compute_loss),
    (AxisType.Explicit, compute_loss),
    (AxisType.Auto, compute_mapped_loss),
]:
    mesh = jax.make_mesh((2,), ("items",), (axis_type,))
    with jax.set_mesh(mesh):
        actual = compute_updates(function, jax.device_put(batch, NamedSharding(mesh, P("items"))))
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6)
