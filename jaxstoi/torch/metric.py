"""`Metric`: the running mean of any array metric in the registry, for torchmetrics."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torchmetrics
from numpy.typing import ArrayLike

from jaxstoi.engine.losses import select_counted_scores
from jaxstoi.engine.validation import validate_sample_rate
from jaxstoi.metrics import registry
from jaxstoi.torch.scoring import compute_scores


class Metric(torchmetrics.Metric):
    """The mean of a metric over all items of all batches and processes.

    Items count as they do in `Loss`. One whose target has too little speech is skipped, and a
    valid sample that is not finite makes the mean NaN. A cast to half precision has no effect.

    Args:
        metric: A metric's name, such as "stoi", "estoi", "si_sdr" or "predicted_stoi".
        sample_rate: Of the signals, in Hz.
        **options: The metric's options, and those of every `torchmetrics.Metric`.

    Raises:
        ValueError: If `metric` or `sample_rate` is invalid, or one of `options` is unknown.

    Example:
        >>> metric, target = Metric("stoi", 16000), torch.randn(4, 16000)
        >>> metric.update(0.5 * target, target)
        >>> round(metric.compute().item(), 4)
        1.0
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    sum: torch.Tensor
    count: torch.Tensor

    def __init__(self, metric: str, sample_rate: float, **options: Any) -> None:
        metric_options = {
            name: options.pop(name) for name in registry.get_option_names(metric) if name in options
        }
        super().__init__(**options)
        self.metric, self.sample_rate = metric, validate_sample_rate(sample_rate)
        self.options = metric_options
        self.add_state("sum", torch.tensor(0.0, dtype=torch.float32), "sum")
        self.add_state("count", torch.tensor(0), "sum")
        # A MetricCollection computes only one of two metrics whose states agree after the first
        # batch. A state named after the settings prevents it from merging different metrics.
        settings = pickle.dumps((metric, self.sample_rate, metric_options))
        settings_hash = hashlib.sha256(settings).hexdigest()
        self.add_state(f"settings_{settings_hash[:16]}", torch.tensor(0), "sum")

    def _apply(self, fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Self:
        """Apply a module's cast or move `fn`, but keep the states out of half precision."""

        def convert_state(state: torch.Tensor) -> torch.Tensor:
            converted = fn(state)
            is_precise = converted.dtype.itemsize >= torch.float32.itemsize
            return converted if is_precise else state.to(converted.device)

        super()._apply(convert_state, *args, **kwargs)
        return self

    def update(
        self,
        estimate: torch.Tensor | None = None,
        target: torch.Tensor | None = None,
        lengths: ArrayLike | None = None,
        *,
        preds: torch.Tensor | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Add the scores of the batch `estimate` to the mean.

        Args:
            estimate: The model's output, of shape (..., time).
            target: The clean speech, aligned with it. A metric without a reference ignores it.
            lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
            preds: The estimate, under the name that the other metrics of a collection use.
            options: Options for this batch only, such as per-item values.
        """
        estimate = preds if estimate is None else estimate
        if isinstance(estimate, torch.Tensor) and estimate.dtype == torch.float64:
            estimate = estimate.float()  # which is twice as fast, and as precise as the sum
        options = {**self.options, **(options or {})}
        with torch.no_grad():
            scores_and_flags = compute_scores(
                self.metric, self.sample_rate, options, estimate, target, lengths
            )
            values, is_counted = select_counted_scores(*scores_and_flags)
        self.sum += values.sum().to(self.sum)
        self.count += is_counted.sum().to(self.count)

    def compute(self) -> torch.Tensor:
        """Return the running mean, or NaN if no item has been counted."""
        return self.sum / self.count

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot `val`, by default the running mean, on the axes `ax`, as torchmetrics does."""
        return self._plot(val, ax)
