"""The state of a training run after its latest epoch, stored by Orbax."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxstoi.errors import format_option
from jaxstoi.io.atomic import DISK_FULL_ERRNOS, annotate_disk_full_error
from jaxstoi.io.checksums import hash_arrays

FORMAT_VERSION = 2  # version 1 had no checksum

ArrayTree = dict[str, Any]  # a pytree of arrays
History = list[dict[str, float]]  # the statistics of each epoch


def _compute_checksum(arrays: ArrayTree) -> str:
    return hash_arrays(*map(np.asarray, jax.tree.leaves(arrays)))


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    """Disable logging: Orbax logs a traceback for each array that fails, besides raising."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(previous_level)


def _make_corruption_error(path: Path) -> ValueError:
    option = format_option("overwrite=True")
    return ValueError(f"checkpoint {path} is damaged: restart the run with {option}")


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """The latest checkpoint in `directory`. With several hosts, all must call each method."""

    def __init__(self, directory: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._directory = directory
        try:
            self._manager = ocp.CheckpointManager(directory.absolute(), options=options)
        except ValueError as error:
            raise _make_corruption_error(directory) from error

    def __exit__(self, *exception_info: object) -> None:
        self._manager.close()

    def save(self, arrays: ArrayTree, history: History) -> None:
        """Write the host `arrays` and `history` as the checkpoint of epoch `len(history)`."""
        metadata = {
            "format_version": FORMAT_VERSION,
            "history": history,
            "checksum": _compute_checksum(arrays),
        }
        items = {"arrays": ocp.args.StandardSave(arrays), "notes": ocp.args.JsonSave(metadata)}
        with _suppress_logging(), annotate_disk_full_error(self._directory):
            # A write that fails inside Orbax leaves threads that print tracebacks, so check for
            # free space first.
            with tempfile.TemporaryFile(dir=self._directory) as probe_file:
                probe_file.write(bytes(sum(np.asarray(a).nbytes for a in jax.tree.leaves(arrays))))
            try:
                self._manager.save(len(history), args=ocp.args.Composite(**items))
            except ValueError as error:  # TensorStore reports OS errors as ValueError
                code = next(
                    (code for code in DISK_FULL_ERRNOS if os.strerror(code) in str(error)), None
                )
                raise OSError(code, f"cannot write a checkpoint to {self._directory}") from error

    def _read_items(self, epoch: int, **items: ocp.args.CheckpointArgs) -> ocp.args.Composite:
        try:
            with _suppress_logging():
                return self._manager.restore(epoch, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax has no single exception type for this
            raise _make_corruption_error(self._directory / str(epoch)) from error

    def restore(self, initial_arrays: ArrayTree) -> tuple[ArrayTree, History]:
        """Return the latest arrays and history, or `(initial_arrays, [])` without a checkpoint."""
        epoch = self._manager.latest_step()
        if epoch is None:
            return initial_arrays, []
        metadata = self._read_items(epoch, notes=ocp.args.JsonRestore())["notes"]
        if metadata["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{self._directory} has format version {metadata['format_version']}, and this "
                f"release reads up to version {FORMAT_VERSION}: upgrade jaxstoi"
            )
        arrays = self._read_items(epoch, arrays=ocp.args.StandardRestore(initial_arrays))["arrays"]
        if metadata.get("checksum") not in (None, _compute_checksum(arrays)):
            raise _make_corruption_error(self._directory / str(epoch))
        return arrays, metadata["history"]
