"""A reference implementation of AVIntell in PyTorch's layers, with the same weights."""

import numpy as np
import torch
from scipy import fft
from torch import nn

from jaxstoi.metrics.avintell.network import COVARIATE_GAIN, TOWER_WIDTH, UNIT_COUNT, AVIntell
from jaxstoi.metrics.avintell.spans import MIN_NORMALIZED_POWER, SILENCE_THRESHOLD, SPAN_FRAMES
from jaxstoi.metrics.avintell.spectrogram import LOG_OFFSET, LOG_SCALE, POWER_FLOOR
from jaxstoi.metrics.avintell.summary import EDGES, SHAPE_FLOOR


def _convert_weights(model: AVIntell) -> dict[str, np.ndarray]:
    """Return the weights of `model` with PyTorch's names and axis order."""
    arrays = {name: np.asarray(array) for name, array in model.get_arrays().items()}
    renamed: dict[str, np.ndarray] = {}
    for name, suffix in (("forward", "l0"), ("backward", "l0_reverse")):
        bias = arrays.pop(f"{name}.input.bias")
        renamed |= {
            f"lstm.weight_ih_{suffix}": arrays.pop(f"{name}.input.kernel").T,
            f"lstm.weight_hh_{suffix}": arrays.pop(f"{name}.kernel").T,
            f"lstm.bias_ih_{suffix}": bias,
            f"lstm.bias_hh_{suffix}": 0 * bias,  # PyTorch adds two biases
        }
    for name, array in arrays.items():
        torch_name = name.replace("layers.", "").replace("kernel", "weight")
        renamed[torch_name] = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
    return renamed


def _split_into_spans(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Split `values`, of shape (..., frames, features), into spans of frames."""
    return values.tensor_split(
        list(range(SPAN_FRAMES, values.shape[-2] - SPAN_FRAMES + 1, SPAN_FRAMES)), -2
    )


class TorchReferenceModel(nn.Module):
    """Scores equally long 16 kHz waveforms of shape (batch, time). It begins in `eval` mode.

    It supports the presets `default` and `paper`.
    """

    def __init__(self, model: AVIntell) -> None:
        super().__init__()
        self.config = model.config
        self.towers = nn.ModuleDict(
            {
                role: nn.ModuleList(
                    nn.Conv2d(
                        layer.kernel.shape[2],
                        layer.kernel.shape[3],
                        3,
                        (1, layer.stride),
                        padding=1,
                    )
                    for layer in model.towers[role].layers
                )
                for role in self.config.roles
            }
        )
        self.lstm = nn.LSTM(
            TOWER_WIDTH * len(self.towers), UNIT_COUNT, batch_first=True, bidirectional=True
        )
        self.hidden, self.output = (
            nn.Linear(model.hidden.kernel.shape[0], UNIT_COUNT),
            nn.Linear(UNIT_COUNT, 1),
        )
        self.dropout, self.summary = nn.Dropout(0.3), nn.Module()
        if model.summary is not None:
            for name in ("mean", "scale"):
                self.summary.register_buffer(name, torch.zeros(model.summary.width))
        self.load_state_dict(
            {name: torch.tensor(array) for name, array in _convert_weights(model).items()}
        )
        self.to(memory_format=torch.channels_last).eval()
        self.lstm.train()  # it has no dropout, and cuDNN gives gradients only in this mode

    def _compute_spectra(self, signals: torch.Tensor) -> torch.Tensor:
        """Return the spectrograms of `signals`, (batch, time), with shape (batch, frames, 257).

        They are the paper's scaled magnitudes, or else powers relative to the signal's mean power.
        """
        if self.config.fixed_length:
            signals = nn.functional.pad(signals, (0, self.config.fixed_length - signals.shape[-1]))
        window = torch.hamming_window(512, dtype=signals.dtype, device=signals.device)
        spectra = torch.stft(
            signals, 512, 256, window=window, pad_mode="constant", return_complex=True
        ).mT
        if self.config.fixed_length:
            magnitudes = spectra.abs()
            magnitudes = magnitudes - magnitudes.amin((1, 2), keepdim=True)
            return magnitudes / magnitudes.amax((1, 2), keepdim=True).clamp_min(1e-30)
        mean = signals.square().mean(-1)[:, None, None] * window.square().sum()
        return (spectra.real**2 + spectra.imag**2) / mean.clamp_min(1e-30)

    def _compute_summary(self, powers: list[torch.Tensor]) -> torch.Tensor:
        """Return band levels and correlations of a span, from each signal's `powers`."""
        bands = [
            torch.stack([band.mean(-1) for band in p.tensor_split(EDGES.tolist(), -1)[1:-1]], -1)
            for p in powers
        ]
        parts = [band.mean(1).log() for band in bands]
        if len(bands) == 2:
            tracks = [[band.sqrt() for band in bands]]
            if self.config.shapes:
                cosines = bands[0].new_tensor(fft.dct(np.eye(EDGES.size - 1), norm="ortho"))
                level = bands[0].mean(1, keepdim=True)
                tracks.append([(b / level + SHAPE_FLOOR) ** (1 / 3) @ cosines for b in bands])
            for pair in tracks:
                x, y = (track - track.mean(1, keepdim=True) for track in pair)
                variance_product = (x.square().mean(1) + POWER_FLOOR) * (
                    y.square().mean(1) + POWER_FLOOR
                )
                parts.append((x * y).mean(1) / variance_product.sqrt())
        return torch.cat(parts, -1)

    def _compute_frame_scores(
        self,
        spectra: list[torch.Tensor],
        extras: list[torch.Tensor],
        covariates: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return scores, (batch, frames), from the towers' `spectra` and per-frame `extras`."""
        features = []
        for tower, spectrum in zip(self.towers.values(), spectra, strict=True):
            hidden = spectrum[:, None]
            for layer in tower.children():
                hidden = layer(hidden).relu_()
            features.append(hidden.permute(0, 2, 3, 1).flatten(2))
        spans = _split_into_spans(torch.cat(features, -1))
        states = [torch.cat([self.lstm(span)[0] for span in spans], 1), *extras]
        if covariates is not None:
            states.append(COVARIATE_GAIN * covariates[:, None].expand(-1, states[0].shape[1], -1))
        return self.output(self.dropout(self.hidden(torch.cat(states, -1)).relu()))[..., 0]

    def forward(
        self,
        reference: torch.Tensor,
        degraded: torch.Tensor,
        covariates: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the mean frame score of `degraded`. The paper's preset is not clipped to 0..1.

        A reference-free model ignores `reference`. `covariates`, (batch, width), are encoded.
        """
        spectra = [
            self._compute_spectra(signals) for signals in (degraded, reference)[: len(self.towers)]
        ]
        if self.config.fixed_length:
            return self._compute_frame_scores(spectra, [], covariates).mean(-1)
        powers, summaries, masks = [], [], []
        for span in _split_into_spans(torch.stack(spectra)):
            level, frame_count = span.mean((2, 3), keepdim=True), span.shape[2]
            powers.append(span / (level + MIN_NORMALIZED_POWER) + POWER_FLOOR)
            summaries.append(
                self._compute_summary(list(powers[-1]))[:, None].expand(-1, frame_count, -1)
            )
            masks.append((level[-1, ..., 0] > SILENCE_THRESHOLD).expand(-1, frame_count))
        logs = list(LOG_SCALE * torch.cat(powers, 2).log() + LOG_OFFSET)
        mean, scale = (self.get_buffer(f"summary.{name}") for name in ("mean", "scale"))
        standardized = (torch.cat(summaries, 1) - mean) / scale
        scores = self._compute_frame_scores(logs, [standardized], covariates).sigmoid()
        weights = torch.cat(masks, 1)
        return (scores * weights).sum(-1) / weights.sum(-1)
