"""Cross-validate a preset: `python -m train.cross_validate MANIFEST WORK --by word`.

Only the rows whose `split` is train are used. Each fold holds complete groups of the column, and is
scored by a model that `jaxstoi.train` makes from the other folds. A stopped run resumes from its
last checkpoint.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import jaxstoi
from jaxstoi.evaluation.statistics import compute_agreement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("work", type=Path, help="a directory for the runs")
    parser.add_argument("--by", required=True, help="the column whose groups stay together")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--preset")
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.manifest, keep_default_na=False).query("split == 'train'")
    for role in ("reference", "degraded"):
        rows[role] = [str(arguments.manifest.resolve().parent / path) for path in rows[role]]
    group_indices, group_names = pd.factorize(rows[arguments.by], sort=True)
    folds = np.random.default_rng(0).permutation(group_names.size)[group_indices] % arguments.folds
    fold_predictions = []
    for fold in range(arguments.folds):
        manifest = rows.assign(split=np.where(folds == fold, "test", "train"))
        options = {"preset": arguments.preset, "seed": fold, "resume": True, "progress": True}
        run = jaxstoi.train(manifest, arguments.work / str(fold), **options)
        print(f"Fold {fold}: LCC {run.results['lcc'][0]:.3f}", flush=True)
        fold_predictions.append(run.predictions)
    pooled = pd.concat(fold_predictions)
    statistics = {}
    for name in pooled.columns.intersection(["avintell", "stoi", "estoi", "ni_stoi"]):
        pairs = pooled[[name, "score"]].dropna().to_numpy(float)
        statistics[name] = {"rows": len(pairs), **compute_agreement(*pairs.T)}
    print(pd.DataFrame(statistics).T.round(4).to_string())


if __name__ == "__main__":
    main()
