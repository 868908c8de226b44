"""Validation of arguments that are not audio."""

import numbers
from typing import Any

MIN_RATE, MAX_RATE = 4_000, 384_000


def validate_sample_rate(sample_rate: Any) -> int:
    """Return `sample_rate` as a Python integer, or raise if it is not a supported rate."""
    rate = sample_rate.item() if getattr(sample_rate, "ndim", None) == 0 else sample_rate
    if not isinstance(rate, numbers.Real):
        raise TypeError(f"sample_rate must be a number in Hz, not {type(rate).__name__}")
    if not (MIN_RATE <= float(rate) <= MAX_RATE and float(rate).is_integer()):
        raise ValueError(
            f"the sample rate must be an integer in Hz (not kHz) from {MIN_RATE:,} to "
            f"{MAX_RATE:,}; got {rate}"
        )
    return round(float(rate))


def validate_integer(name: str, value: object, minimum: int) -> None:
    if not (isinstance(value, numbers.Integral) and minimum <= int(value) < 2**31):
        raise ValueError(f"{name} must be an integer in [{minimum}, 2**31); got {value!r}")


def validate_model_type[T](model: object, kind: type[T]) -> T:
    if not isinstance(model, kind):
        name = kind.__name__
        raise TypeError(
            f"model must be {'an' if name[0] == 'A' else 'a'} {name}, not {type(model).__name__}; "
            f"{name}.load(path) reads one from a file"
        )
    return model
