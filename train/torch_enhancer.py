"""Train a PyTorch enhancer through `jaxstoi.torch.Loss`: `python -m train.torch_enhancer DATA`.

The mixtures are those of `train.enhancement`. The table is of unseen talkers and noises.
"""

import argparse
import time
from pathlib import Path

import torch

from jaxstoi.torch import Loss
from train import enhancement
from train.material import RATE, Material

_FRAME_SIZE, _WIDTH = 512, 96
_L1_WEIGHT = 10.0  # the speech has an RMS of 0.05


class Enhancer(torch.nn.Module):
    """Dilated convolutions along time, from log spectra to a gain of 0 to 1 for each bin."""

    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Conv1d(_FRAME_SIZE // 2 + 1, _WIDTH, 1)
        self.blocks = torch.nn.ModuleList(
            torch.nn.Conv1d(_WIDTH, _WIDTH, 3, padding=dilation, dilation=dilation)
            for dilation in (1, 2, 4, 8)
        )
        self.last = torch.nn.Conv1d(_WIDTH, _FRAME_SIZE // 2 + 1, 1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        stft_options = {
            "n_fft": _FRAME_SIZE,
            "hop_length": _FRAME_SIZE // 2,
            "window": torch.hann_window(_FRAME_SIZE),
        }
        spectra = torch.stft(noisy, **stft_options, return_complex=True)
        levels = torch.log(spectra.abs() + 1e-4)
        hidden = self.first(levels - levels.mean(-1, keepdim=True))
        for block in self.blocks:
            hidden = hidden + 0.5 * block(hidden.relu())
        masked = spectra * self.last(hidden.relu()).sigmoid()
        return torch.istft(masked, **stft_options, length=noisy.shape[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/ and noise/")
    parser.add_argument("--seconds", type=float, default=120, help="of training, with compilation")
    arguments = parser.parse_args()
    training_material, test_material = (
        Material.load(arguments.data, split) for split in ("train", "test")
    )
    torch.manual_seed(0)
    model, estoi_loss = Enhancer(), Loss("estoi", RATE)
    optimizer, deadline = torch.optim.Adam(model.parameters()), time.monotonic() + arguments.seconds
    batches, step_count = enhancement.generate_training_mixtures(training_material), 0
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        clean, noisy = map(torch.from_numpy, next(batches))
        output = model(noisy)
        loss = estoi_loss(output, clean) + _L1_WEIGHT * torch.nn.functional.l1_loss(output, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = 2e-3 * remaining_seconds / arguments.seconds
        optimizer.step()
        step_count += 1

    clean, noisy = enhancement.make_test_mixtures(test_material)
    print(enhancement.TABLE_HEADER)
    enhancement.print_row(clean, "Noisy input", noisy)
    with torch.no_grad():
        output = model(torch.from_numpy(noisy)).numpy()
    enhancement.print_row(clean, f"Trained for {step_count:,} steps", output)


if __name__ == "__main__":
    main()
