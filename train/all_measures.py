"""Every measure on a listening test's test rows: `python -m train.all_measures MANIFEST`.

The table has the form of the AVIntell paper's Table 1, followed by the LCC in each range of SNR.
The manifest needs the columns `split` and `snr_db`.
"""

import argparse
from pathlib import Path

import pandas as pd

import jaxstoi
from jaxstoi.evaluation.report import ALL
from jaxstoi.metrics.registry import METRICS

_METRICS = [name for name, spec in METRICS.items() if not spec.is_function]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument(
        "--model", type=Path, nargs="+", default=[], help="add networks trained on this test"
    )
    parser.add_argument("--ranges", type=float, nargs="+", help="the edges of the SNR ranges")
    parser.add_argument("--without", nargs="+", default=[], help="metrics to exclude")
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.manifest).query("split == 'test'").reset_index(drop=True)
    degraded, reference = (
        arguments.manifest.parent / rows[name] for name in ("degraded", "reference")
    )
    names = [name for name in _METRICS if name not in arguments.without]
    scores = jaxstoi.score(degraded, reference=reference, metrics=names)[names]
    for path in arguments.model:
        model = jaxstoi.AVIntell.load(path)
        model_scores = jaxstoi.score(degraded, reference=reference, metrics="avintell", model=model)
        scores[f"{path}, preset {model.config.preset}"] = model_scores["avintell"]
    table = rows.filter(["score", "n_correct", "n_trials", "snr_db"]).join(scores)
    statistics = jaxstoi.evaluate(
        table, measures=list(scores), breakdown="snr_db", ranges=arguments.ranges
    ).figures

    ranges = [group for group in statistics["group"].unique() if " to " in group]
    headers = [f"{group.removeprefix('snr_db ')} dB" for group in ranges]
    print(f"{len(rows):,} rows\n")
    print(f"| Measure | Mean | LCC | SRCC | MSE | MSE, mapped | {' | '.join(headers)} |")
    print("|---|" + "--:|" * (5 + len(ranges)))
    for name, by_group in statistics.set_index("group").groupby("measure", sort=False):
        overall = by_group.loc[ALL]
        cells = [
            f"{scores[name].mean():.2f}",
            f"{overall.lcc:.3f} ({overall.lcc_low:.2f} to {overall.lcc_high:.2f})",
            f"{overall.srcc:.3f} | {overall.mse:.4f} | {overall.rmse**2:.4f}".replace("nan", ""),
            *(f"{by_group.lcc[group]:.2f}" for group in ranges),
        ]
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
