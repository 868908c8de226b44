"""The state of JAX's runtime in this process. This module imports no JAX."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

_jax_process_id: int | None = None  # of the process that forked after it had started JAX


def is_jax_initialized() -> bool:
    """Return whether JAX has set up its devices, without making it do so."""
    if (config := getattr(sys.modules.get("jax"), "config", None)) is None:
        return False
    # JAX has no public query, but refuses to change this option once it has its devices.
    device_count = config.jax_num_cpu_devices
    try:
        config.update("jax_num_cpu_devices", device_count - 1)
    except RuntimeError:
        return True
    config.update("jax_num_cpu_devices", device_count)
    return False


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()


@contextlib.contextmanager
def suspend_jax_contexts() -> Iterator[None]:
    """Do host work in the calling thread as a worker would: outside traces and debugging modes."""
    if (jax := sys.modules.get("jax")) is None or _thread_state.is_suspended:
        yield
        return
    with (
        jax.core.eval_context(),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
    ):
        _thread_state.is_suspended = True
        try:
            yield
        finally:
            _thread_state.is_suspended = False


def disable_gpu_preallocation() -> None:
    """Stop JAX from claiming three quarters of a GPU's memory. Call it before JAX's first use."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _record_fork() -> None:
    global _jax_process_id
    if _jax_process_id is None and is_jax_initialized():
        _jax_process_id = os.getpid()


def raise_if_forked() -> None:
    """Raise in a child that would hang, because JAX's threads do not survive a fork."""
    if _jax_process_id not in (None, os.getpid()):
        raise RuntimeError(
            "this process was forked after JAX had run in its parent, and JAX cannot work in it. "
            'Start workers with "spawn": multiprocessing.get_context("spawn"), or '
            'DataLoader(multiprocessing_context="spawn")'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_fork)  # in the child, JAX's locks may be held forever
