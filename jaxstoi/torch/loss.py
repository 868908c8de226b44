"""`Loss`: any differentiable metric in the registry as a PyTorch module."""

from typing import Any

import torch
from numpy.typing import ArrayLike

from jaxstoi.engine.inputs import validate_loss_lengths
from jaxstoi.engine.losses import reduce_loss, validate_reduction
from jaxstoi.engine.validation import validate_sample_rate
from jaxstoi.metrics import registry
from jaxstoi.torch.scoring import compute_scores


class Loss(torch.nn.Module):
    """One minus a metric, or minus the metric if it has no best value, as SI-SDR and SRMR do not.

    An item whose target has too little speech is skipped, and has a loss of 0 under
    `reduction="none"`. A valid sample that is not finite makes the loss and its gradient NaN.

    Args:
        metric: A metric's name, such as "stoi", "estoi", "si_sdr" or "predicted_stoi".
        sample_rate: Of the signals, in Hz.
        reduction: "mean" or "sum" over the items, or "none" for each item's loss.
        **options: The metric's options, as its array function names them.

    Raises:
        ValueError: If `metric`, `sample_rate` or `reduction` is invalid.
        TypeError: If the metric does not have one of `options`.

    Example:
        >>> target = torch.randn(4, 16000)
        >>> estimate = (target + torch.randn(4, 16000)).requires_grad_()
        >>> Loss("estoi", 16000)(estimate, target).backward()
        >>> estimate.grad.shape
        torch.Size([4, 16000])
    """

    def __init__(
        self, metric: str, sample_rate: float, reduction: str = "mean", **options: Any
    ) -> None:
        super().__init__()
        registry.validate_options(metric, options)
        self.metric, self.sample_rate = metric, validate_sample_rate(sample_rate)
        self.reduction, self.options = validate_reduction(reduction), options

    @torch.compiler.disable
    def forward(
        self,
        estimate: torch.Tensor,
        target: torch.Tensor | None = None,
        lengths: ArrayLike | None = None,
        **options: Any,
    ) -> torch.Tensor:
        """Return the loss of `estimate`.

        Args:
            estimate: The model's output, of shape (..., time).
            target: The clean speech, aligned with it. A metric without a reference ignores it.
            lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
            **options: Options for this batch only, such as per-item values.

        Returns:
            A tensor on the device of `estimate`: float64 if that is float64, and else float32.

        Raises:
            TypeError: If a signal that the metric needs is not a tensor.
            ValueError: If a shape, `lengths` or an option is invalid.
        """
        reduction, options = validate_reduction(self.reduction), self.options | options
        measure, *scores_and_flags = compute_scores(
            self.metric, self.sample_rate, options, estimate, target, lengths
        )
        validate_loss_lengths(measure, lengths, self.sample_rate)
        return reduce_loss(measure, reduction, *scores_and_flags)

    def extra_repr(self) -> str:
        return f"{self.metric!r}, {self.sample_rate}, reduction={self.reduction!r}"
