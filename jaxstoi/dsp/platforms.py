"""Selection between a step's CPU implementation and its accelerator implementation."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata

# Whether the program that is being traced is for the CPU; None if that is not known yet.
for_cpu = jax.make_user_context(None)


def select_by_platform[T](*, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """Return `cpu()` on the CPU, else the equivalent `default()`. Only one is compiled."""
    if for_cpu.value is not None:
        return cpu() if for_cpu.value else default()

    def make_branch(is_cpu: bool) -> Callable[[], T]:
        def run_branch() -> T:
            with for_cpu(is_cpu):  # so that nested selections trace only one implementation
                return select_by_platform(cpu=cpu, default=default)

        return run_branch

    return lax.platform_dependent(cpu=make_branch(True), default=make_branch(False))


_call_barrier = jax.jit(lambda arrays: lax.optimization_barrier(arrays))


def prevent_fusion[T](arrays: T) -> T:
    """Return `arrays` unchanged, but make the CPU materialise them and their gradient.

    XLA's CPU code is up to ten times slower where it fuses a gather, a transpose or padding with
    its neighbours, or reads a computed value at several indices. It fuses across a bare
    `optimization_barrier`, but not across a call.
    """

    def materialize_arrays() -> T:
        with set_xla_metadata(inlineable="false"):
            return _call_barrier(arrays)

    return select_by_platform(cpu=materialize_arrays, default=lambda: arrays)


def run_on_one_core[T](compute: Callable[[], T]) -> T:
    """Return `compute()` from a branch that is always taken, in which XLA splits no operation.

    An item's operations take microseconds each, which is less than handing one to another core.
    """
    jitted_compute = jax.jit(compute)
    is_taken = lax.optimization_barrier(True)
    return lax.cond(
        is_taken, jitted_compute, lambda: jax.tree.map(jnp.zeros_like, jitted_compute())
    )


def transpose_contiguous(matrix: Array) -> Array:
    """Return `matrix.T`, row-major on the CPU. Without the new axis XLA only changes the layout."""
    return prevent_fusion(prevent_fusion(matrix).T[None])[0]


def compute_partial_jvp[T](
    function: Callable[..., T], arguments: Sequence[Array], tangents: Sequence[object]
) -> tuple[T, T]:
    """Return `jax.jvp` of `function` along the `tangents` that are not a `SymbolicZero`."""
    nonzero_tangents = {
        n: tangent for n, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)
    }

    def call_with_values(values: dict[int, Array]) -> T:
        return function(*(values.get(n, argument) for n, argument in enumerate(arguments)))

    return jax.jvp(
        call_with_values, ({n: arguments[n] for n in nonzero_tangents},), (nonzero_tangents,)
    )


def define_transpose(
    forward: Callable[[Array], Array], backward: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Return the linear function `forward`, with its transpose `backward` as its gradient rule."""
    linear = jax.custom_jvp(forward)

    @linear.defjvp
    def compute_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result = linear(*primals)
        return result, jax.linear_transpose(backward, result)(*tangents)[0]

    return linear


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def sum_short_axis(term: Callable[..., Array], axis: int, *arrays: Array) -> Array:
    """Return `term(*arrays).sum(axis, keepdims=True)`, for a short `axis` that is not the last.

    On the CPU, adding slices is twice as fast as XLA's reduction.
    """

    def sum_unrolled() -> Array:
        stored, size = prevent_fusion(arrays), max(array.shape[axis] for array in arrays)
        slices = ([a] * size if a.shape[axis] == 1 else jnp.split(a, size, axis) for a in stored)
        return prevent_fusion(functools.reduce(lax.add, map(jax.jit(term), *slices)))

    return select_by_platform(
        cpu=sum_unrolled, default=lambda: term(*arrays).sum(axis, keepdims=True)
    )


@functools.partial(sum_short_axis.defjvp, symbolic_zeros=True)
def _compute_axis_sum_jvp(
    term: Callable[..., Array], axis: int, primals: Sequence[Array], tangents: Sequence[object]
) -> tuple[Array, Array]:
    shape = jnp.broadcast_shapes(*(array.shape for array in primals))
    _, term_tangents = compute_partial_jvp(
        lambda *arrays: term(*(broadcast_short_axis(a, shape) for a in arrays)), primals, tangents
    )
    return sum_short_axis(term, axis, *primals), term_tangents.sum(axis, keepdims=True)


def broadcast_short_axis(values: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast `values` to `shape` along at most one axis. The gradient uses `sum_short_axis`."""
    if values.shape == shape:
        return values
    axis = next(n for n, size in enumerate(shape) if values.shape[n] != size)
    sum_axis = functools.partial(sum_short_axis, jnp.positive, axis)
    return define_transpose(lambda array: jnp.broadcast_to(array, shape), sum_axis)(values)
