"""Cache keys that identify a compiled program across processes, without tracing it."""

import functools
import hashlib
import io
import itertools
import os
import pickle
import platform
import sys
import types
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A version identifies their code. Any other code, such as a user's, may change unnoticed.
_VERSIONED_PACKAGES = ("jax", "jaxlib", "flax", "numpy", "jaxstoi")
_PROCESSOR_FIELDS = ("model name", "flags", "Features", "CPU part")
# Parts of the names of JAX's options that cannot change a program.
_IRRELEVANT_OPTIONS = ("cache", "_log_", "logging", "jax_platform", "default_device")


class _KeyPickler(pickle.Pickler):
    """Pickles closures too, and gives equal values equal bytes. The result is only hashed."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # no memo, which would depend on the objects' identities
        self.packages = set[str]()

    def reducer_override(self, value: Any) -> Any:
        is_function = isinstance(value, types.FunctionType)
        # `functools.wraps` copies `__module__` to a wrapper, but not `__globals__`.
        module = value.__globals__["__name__"] if is_function else getattr(value, "__module__", "")
        self.packages.add((module or type(value).__module__).partition(".")[0])
        if not is_function:
            return NotImplemented
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        location = module, code.co_qualname, code.co_firstlineno, code.co_code, code.co_names
        return tuple, ((*location, value.__defaults__, value.__kwdefaults__, cells),)


def hash_package() -> bytes:
    """Return a digest of this package's source files and assets."""
    digest = hashlib.sha256()
    for directory, subdirectories, names in _PACKAGE_DIRECTORY.walk():
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(name for name in names if not name.startswith(".")):
            digest.update(name.encode() + hashlib.sha256((directory / name).read_bytes()).digest())
    return digest.digest()


# Taken on import: if the files are upgraded later, this process still runs the old code.
PACKAGE_DIGEST = hash_package()


@functools.cache
def describe_processor() -> dict[str, str]:
    """Return the CPU's `model name`, and its instruction sets where the system lists them."""
    description = {"model name": platform.processor() if os.name == "nt" else platform.machine()}
    if (path := Path("/proc/cpuinfo")).exists():
        with path.open() as file:
            fields = (line.split(":", 1) for line in itertools.takewhile(str.strip, file))
            description |= {
                k.strip(): v.strip() for k, v in fields if k.strip() in _PROCESSOR_FIELDS
            }
    return description


def compute_program_key(signature: object, device: jax.Device) -> str:
    """Return a key for the program that `signature` describes, compiled here for `device`.

    Raises:
        pickle.PicklingError: If `signature` refers to code outside `_VERSIONED_PACKAGES`.
    """
    pickler = _KeyPickler(file := io.BytesIO())
    pickler.dump(signature)
    packages = pickler.packages - sys.stdlib_module_names
    if unversioned := packages.difference(_VERSIONED_PACKAGES):
        raise pickle.PicklingError(f"the program depends on the code of {sorted(unversioned)}")
    environment = (
        PACKAGE_DIGEST,
        (sys.version, jax.__version__, jaxlib.version.__version__, np.__version__),
        "flax" in packages and sys.modules["flax"].__version__,
        (device.client.platform_version, device.device_kind, device.id),
        (describe_processor(), np.show_config(mode="dicts").get("SIMD Extensions")),
        (os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")),
        sorted(
            (name, repr(value))
            for name, value in jax.config.values.items()
            if not any(part in name for part in _IRRELEVANT_OPTIONS)
        ),
    )
    return hashlib.sha256(file.getvalue() + repr(environment).encode()).hexdigest()
