"""A metric's scores as tensors that PyTorch can differentiate."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from jaxstoi.engine.gradients import add_gradients
from jaxstoi.engine.inputs import select_roles
from jaxstoi.engine.measure import Measure, Role, Setup
from jaxstoi.metrics import registry
from jaxstoi.torch.interop import initialize_jax, score_tensors

_ARGUMENT_NAMES = {"degraded": "estimate", "reference": "target"}


def _scale_gradient(gradient: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return `gradient * weights`.

    On the CPU NumPy computes it: PyTorch's threads would spin for longer than the product takes.
    """
    if gradient.is_cpu and not torch.is_grad_enabled():
        with np.errstate(all="ignore"):  # a gradient scaler expects overflow
            return torch.from_numpy(gradient.numpy(force=True) * weights.numpy(force=True))
    return gradient * weights


class _ScoreFunction(torch.autograd.Function):
    """Computes each item's gradient with its scalar score, so `backward` only scales it."""

    @staticmethod
    def forward(
        setup: Setup,
        sample_rate: int,
        lengths: ArrayLike | None,
        gradient_roles: tuple[Role, ...],
        *signals: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        measure = setup.measure
        if gradient_roles:
            setup = setup._replace(measure=add_gradients(measure, gradient_roles))
        signals_by_role = dict(zip(measure.roles, signals, strict=True))
        values, failure_flags, gradients = score_tensors(
            setup, signals_by_role, sample_rate, lengths
        )
        return (
            values[measure.first_column],
            failure_flags[measure.first_column],
            *(gradients[role] for role in gradient_roles),
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.roles, ctx.gradient_roles = inputs[0].measure.roles, inputs[3]
        # The gradients are outputs, so that an attempt to differentiate them calls `backward`.
        ctx.save_for_backward(*output[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(
        ctx: Any, weights: torch.Tensor | None, *other_cotangents: torch.Tensor | None
    ) -> tuple[Any, ...]:
        if any(cotangent is not None for cotangent in other_cotangents):
            raise RuntimeError(
                "jaxstoi.torch.Loss has no second derivative; the losses for JAX do have one"
            )
        gradients = {
            role: _scale_gradient(gradient, weights[..., None])
            for role, gradient in zip(ctx.gradient_roles, ctx.saved_tensors, strict=True)
            if weights is not None
        }
        return None, None, None, None, *map(gradients.get, ctx.roles)


def _convert_tensors_to_lists(option: Any) -> Any:
    """Return `option` with tensors as lists. A DataLoader collates per-item options as tensors."""
    if isinstance(option, Mapping):
        return {name: _convert_tensors_to_lists(value) for name, value in option.items()}
    if not isinstance(option, torch.Tensor):
        return option
    if option.requires_grad and torch.is_grad_enabled():
        raise ValueError("options have no gradient, but one has requires_grad=True: detach it")
    return option.tolist()


@torch.compiler.disable
def compute_scores(
    name: str,
    sample_rate: int,
    options: Mapping[str, Any],
    estimate: torch.Tensor | None,
    target: torch.Tensor | None,
    lengths: ArrayLike | None,
) -> tuple[Measure, torch.Tensor, torch.Tensor]:
    """Return the measure of the metric `name`, and each item's score and `FailureFlag`s.

    `estimate` and `target` have shape (..., time), and `lengths` is in samples.
    """
    if isinstance(estimate, torch.Tensor):
        initialize_jax(estimate.device)
    setup = registry.build_measure(name, _convert_tensors_to_lists(options))
    signals_by_role = {"degraded": estimate, "reference": target}
    for role, signal in signals_by_role.items():
        if role in setup.measure.roles and not isinstance(signal, torch.Tensor):
            raise TypeError(
                f"{name} needs a tensor as its {_ARGUMENT_NAMES[role]}; got {type(signal).__name__}"
            )
    signals = select_roles(setup.measure, signals_by_role)
    gradient_roles = tuple(
        r for r, s in signals.items() if s.requires_grad and torch.is_grad_enabled()
    )
    values, failure_flags, *_ = _ScoreFunction.apply(
        setup, sample_rate, lengths, gradient_roles, *signals.values()
    )
    return setup.measure, values, failure_flags
