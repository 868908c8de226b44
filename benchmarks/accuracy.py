"""Errors of float32 scores against pystoi and the float64 equations, at common sample rates."""

import numpy as np
import pystoi

import jaxstoi
from benchmarks import material
from jaxstoi.numerics import literal


def compute_errors(x: np.ndarray, y: np.ndarray, rate: int) -> list[float]:
    """Return the errors of STOI, ESTOI and NI-STOI (no threshold noise) for `y` against `x`."""
    actual = jaxstoi.score(y, reference=x, sample_rate=rate, full_scale_db_spl=None).iloc[0]
    x, y = (
        pystoi.utils.resample_oct(s.astype(float), 10_000, rate)
        if rate != 10_000
        else s.astype(float)
        for s in (x, y)
    )
    return [
        abs(actual.stoi - pystoi.stoi(x, y, 10_000)),
        abs(actual.estoi - pystoi.stoi(x, y, 10_000, extended=True)),
        abs(actual.ni_stoi - literal.ni_stoi(y, 10_000, jaxstoi.SpeechModel.default().components)),
    ]


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--count", type=int, default=500, help="pairs of 2 to 8 s for each rate")
    arguments = parser.parse_args()
    speech, rng = material.load_clean_speech(arguments.speech), np.random.default_rng(4)
    print("| Rate | STOI | ESTOI | NI-STOI | Pairs over 1e-5 |\n|--:|--:|--:|--:|--:|")
    for rate in (8000, 10_000, 16_000, 22_050, 44_100, 48_000):
        pairs = (
            material.make_pair(speech, s, rng, rate) for s in rng.uniform(2, 8, arguments.count)
        )
        errors = np.array([compute_errors(x, y, rate) for x, y in pairs])
        errors = errors[~np.isnan(errors).any(1)]  # too little speech for any score
        max_error_cells = " | ".join(f"{error:.0e}" for error in errors.max(0))
        print(
            f"| {rate:,} | {max_error_cells} | {np.sum(errors.max(1) > 1e-5)} of {len(errors)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
