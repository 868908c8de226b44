"""`cached_jit`: programs for one core or device, which are cached in memory and on disk."""

import contextlib
import functools
import inspect
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable

from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.engine import cache, devices, fingerprints
from jaxstoi.engine.runtime import suspend_jax_contexts

_MAX_LOADED_EXECUTABLES = 256
_CPU_OPTIONS = {
    # Each core has its own work, and also splitting single operations among cores costs 25% more.
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}


class _Signature(NamedTuple):
    """All that determines a program, apart from the device and the installed software."""

    function: Callable[..., Any]
    static_arguments: tuple[tuple[int, Any], ...]  # each with its position
    tree: Any  # of the other arguments
    leaf_types: tuple[tuple[tuple[int, ...], Any, bool], ...]  # shape, dtype and weak type
    is_cpu: bool
    is_x64: bool


@functools.cache
def _find_supported_cpu_options() -> dict[str, Any]:
    """Return those of `_CPU_OPTIONS` that this release of XLA accepts. They only affect speed."""
    supported = {}
    for name, value in _CPU_OPTIONS.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
            supported[name] = value
    return supported


def _compile_program(signature: _Signature, device: jax.Device) -> jax.stages.Compiled:
    """Compile a function of the flattened dynamic arguments. Call it outside any trace."""

    def call_flat(*leaves: object) -> Any:
        arguments = list(signature.tree.unflatten(leaves))
        for position, value in signature.static_arguments:
            arguments.insert(position, value)
        return signature.function(*arguments)

    call_flat.__name__ = signature.function.__name__
    with jax.enable_x64(signature.is_x64), jax.default_device(device), for_cpu(signature.is_cpu):
        types = (
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
            for shape, dtype, is_weak in signature.leaf_types
        )
        lowered = jax.jit(call_flat).lower(*types)
        if not signature.is_cpu:
            return lowered.compile()
        try:
            return lowered.compile(_CPU_OPTIONS)
        except jax.errors.JaxRuntimeError:
            return lowered.compile(_find_supported_cpu_options())


class _Executable:
    """A program that the first caller loads or compiles, while other callers wait."""

    def __init__(self, signature: _Signature, device: jax.Device) -> None:
        self._signature, self._device, self._lock = signature, device, threading.Lock()
        self._compiled: jax.stages.Compiled | None = None

    def __call__(self, leaves: Sequence[Any]) -> Any:
        with self._lock:
            if self._compiled is None:
                # A new thread is outside the caller's trace, mesh and other JAX contexts.
                with ThreadPoolExecutor(1) as executor:
                    self._compiled = executor.submit(self._load_or_compile, leaves).result()
        return self._run(self._compiled, leaves)

    def _run(self, compiled: jax.stages.Compiled, leaves: Sequence[Any]) -> Any:
        with suspend_jax_contexts():
            return compiled(*(_move_to_device(leaf, self._device) for leaf in leaves))

    def _deserialize(self, content: bytes) -> jax.stages.Compiled:
        payload, input_tree, output_tree = pickle.loads(content)
        return serialize_executable.deserialize_and_load(
            payload, input_tree, output_tree, self._device.client, [self._device]
        )

    def _load_or_compile(self, leaves: Sequence[Any]) -> jax.stages.Compiled:
        """Any failure of the cache only costs a compilation."""
        directory, key = None, ""
        with contextlib.suppress(Exception), jax.enable_x64(self._signature.is_x64):
            if jax.config.values["jax_enable_compilation_cache"]:
                key = fingerprints.compute_program_key(self._signature, self._device)
                directory = cache.find_cache_directory()
            if directory and (content := cache.read_entry(directory, key)):
                return self._deserialize(content)
        with suspend_jax_contexts():
            compiled = _compile_program(self._signature, self._device)
        with contextlib.suppress(Exception), jax.enable_x64(self._signature.is_x64):
            if directory and fingerprints.hash_package() == fingerprints.PACKAGE_DIGEST:
                content = pickle.dumps(serialize_executable.serialize(compiled))
                # An executable from JAX's own cache is serialized without its machine code, and
                # only running it shows that.
                jax.block_until_ready(self._run(self._deserialize(content), leaves))
                cache.write_entry(directory, key, content)
        return compiled


_get_executable = functools.lru_cache(_MAX_LOADED_EXECUTABLES)(_Executable)
_lookup_lock = threading.Lock()  # `lru_cache` could give two threads different objects


def _describe_leaf(leaf: object) -> tuple[tuple[int, ...], Any, bool]:
    if isinstance(leaf, np.ndarray | np.generic):  # `jax.typeof` takes ten times as long
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    leaf_type = jax.typeof(leaf)
    return leaf_type.shape, leaf_type.dtype, leaf_type.weak_type


def _move_to_device(leaf: object, device: jax.Device) -> Any:
    if isinstance(leaf, jax.Array) and leaf.devices() != {device}:
        return jax.device_put(leaf, device)
    return leaf


def cached_jit(*static_names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator like `jax.jit`, for a function that several threads call at once.

    The function runs on the default device, and on the CPU on one core. It takes concrete,
    positional arguments, of which those in `static_names` must be hashable. Its executable is
    stored on disk, unless it or a static argument holds code from outside this package.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(function).parameters)
        positions = sorted(map(names.index, static_names))

        @functools.wraps(function)
        def call(*arguments: object) -> Any:
            dynamic = tuple(value for n, value in enumerate(arguments) if n not in positions)
            leaves, tree = jax.tree.flatten(dynamic)
            signature = _Signature(
                function,
                tuple((position, arguments[position]) for position in positions),
                tree,
                tuple(map(_describe_leaf, leaves)),
                devices.is_on_cpu(),
                jax.enable_x64.value,
            )
            device = devices.list_local_devices()[0]
            with _lookup_lock:
                executable = _get_executable(signature, device)
            return executable(leaves)

        return call

    return decorate
