"""Regenerate the example listening test, with simulated scores: `python -m train.made_up_test`."""

from pathlib import Path

import numpy as np
import pandas as pd

_SNRS_DB = {"ferry": 10, "garden": 0, "station": -10}
_WORDS_PER_ROW = 5


def main() -> None:
    rng = np.random.default_rng(0)
    rows = [
        {
            "degraded": f"noisy/synthetic_{name}.flac",
            "reference": f"clean/synthetic_{name}.flac",
            "window_start": start_deciseconds / 10,
            "window_end": (start_deciseconds + 12) / 10,
            "snr_db": snr_db,
            "n_correct": rng.binomial(_WORDS_PER_ROW, 1 / (1 + np.exp(-(snr_db + 2) / 6))),
            "n_trials": _WORDS_PER_ROW,
        }
        for name, snr_db in _SNRS_DB.items()
        for start_deciseconds in range(2, 24, 3)
    ]
    pd.DataFrame(rows).to_csv(
        Path(__file__).parents[1] / "examples/listening_test.csv", index=False
    )


if __name__ == "__main__":
    main()
