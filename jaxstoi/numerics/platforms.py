"""The devices of XLA and PyTorch, their supported precisions, and the library versions."""

import platform
from importlib import metadata
from typing import Any, NamedTuple

import jaxstoi
from jaxstoi.engine.devices import get_local_layout
from jaxstoi.engine.fingerprints import describe_processor
from jaxstoi.numerics.report import PRECISIONS


class Device(NamedTuple):
    """The device on which a framework computes."""

    platform: str  # the framework's identifier, such as "cpu" or "cuda"
    name: str
    precisions: tuple[str, ...]


def _create_device(platform_name: str, name: str, cuda_capability: float) -> Device:
    """Return a `Device`.

    A TPU `platform_name` lacks float64, and TF32 needs `cuda_capability` 8.
    """
    is_unsupported = {"float64": platform_name == "tpu", "tf32": cuda_capability < 8}
    precisions = tuple(precision for precision in PRECISIONS if not is_unsupported.get(precision))
    return Device(platform_name, name, precisions)


def get_xla_device() -> Device:
    """Return JAX's first local device."""
    device = get_local_layout().devices[0]
    name = describe_processor()["model name"] if device.platform == "cpu" else device.device_kind
    is_nvidia = "NVIDIA" in name or "Tesla" in name
    return _create_device(
        device.platform, name, float(device.compute_capability) if is_nvidia else 0
    )


def get_pytorch_device() -> Device:
    """Return PyTorch's current GPU, or the CPU if it has none."""
    import torch

    if not torch.cuda.is_available():
        return _create_device("cpu", describe_processor()["model name"], 0)
    capability = torch.cuda.get_device_capability()[0] if torch.version.cuda else 0
    return _create_device("cuda", torch.cuda.get_device_name(), capability)


def describe_platform() -> dict[str, Any]:
    """Return the fields `versions` and `hardware` of a `NumericsReport`."""
    libraries = {name: metadata.version(name) for name in ("numpy", "jax", "jaxlib", "torch")}
    devices = {"xla": get_xla_device(), "pytorch": get_pytorch_device()}
    return {
        "versions": {
            "python": platform.python_version(),
            "jaxstoi": jaxstoi.__version__,
            **libraries,
        },
        "hardware": {key: f"{device.name} ({device.platform})" for key, device in devices.items()},
    }
