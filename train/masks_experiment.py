"""The NI-STOI paper's experiment, on other recordings: `python -m train.masks_experiment DATA`.

It prints the paper's Table 1 and draws its Figs. 4 and 5. The paper's listener scores are not
public, so the target is a prediction too: STOI through its published Dantale mapping.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxstoi
from jaxstoi import degradations
from jaxstoi.evaluation.report import ALL, FITTED, EvaluationReport
from jaxstoi.io import figures
from train.material import RATE, Material

TARGET = "STOI through its Dantale mapping"
_NOISES = {  # substitutes for the paper's speech-shaped, car, bottling hall and cafe noise
    "speech-shaped": "speech_shaped",
    "traffic": "street_traffic",
    "dishes": "kitchen_dishes",
    "one talker": None,
}
_MASKS = {"IBM": degradations.ideal_binary_mask, "TBM": degradations.target_binary_mask}
_CRITERIA_DB = (-np.inf, -24, -16, -8, 0, 8, 16, 24)  # the first leaves the mixture unprocessed
_COMPONENT_COUNTS = (1, 2, 5, 10, 20, 50)
_SAMPLE_COUNT = 3 * RATE
_DANTALE = jaxstoi.Calibration.published("dantale")
_CONDITION_COLUMNS = ["noise", "mask", "level", "rc_db"]


def fit_speech_models(data: Path, train_set: Material) -> dict[str, jaxstoi.SpeechModel]:
    """Return a model for each K, fitted on the female talkers of `train_set` and on all."""
    sexes = pd.read_csv(data / "speech" / "manifest.csv", index_col="path")["sex"]
    models = {}
    for talkers, selected_sexes in {"female": "F", "all": "FM"}.items():
        signals = (
            signal for path, signal in train_set.speech.items() if sexes[path] in selected_sexes
        )
        model = jaxstoi.SpeechModel.fit(signals, RATE, max(_COMPONENT_COUNTS))
        for k in _COMPONENT_COUNTS:
            models[f"NI-STOI, {talkers} talkers, K = {k}"] = jaxstoi.SpeechModel(
                model.components[:k], model.eigenvalues
            )
    return models


def _find_snrs_db(clean: np.ndarray, noises: np.ndarray) -> dict[str, float]:
    """Return the design's three SNRs for the batches `clean` and `noises`.

    They are those at which the target is 50% and 20% without processing, and -60 dB.
    """
    snr_grid_db = np.arange(-50.0, 11, 2)
    mixtures = (
        np.stack([degradations.mix(*pair, snr_db) for pair in zip(clean, noises, strict=True)])
        for snr_db in snr_grid_db
    )
    intelligibilities = [
        _DANTALE(jaxstoi.stoi(clean, mixture, RATE).mean()) for mixture in mixtures
    ]
    return {
        f"{proportion:.0%} point": np.interp(proportion, intelligibilities, snr_grid_db)
        for proportion in (0.5, 0.2)
    } | {"-60 dB": -60}


def generate_conditions(
    train_set: Material, test_set: Material, sentence_count: int
) -> Iterator[tuple[dict[str, Any], np.ndarray, np.ndarray]]:
    """Yield each condition, with clean and processed sentences of `sentence_count` talkers."""
    rng = np.random.default_rng(0)
    path_by_talker = {talker: path for path, talker in test_set.talkers.items()}
    *target_paths, competing_path = list(path_by_talker.values())[: sentence_count + 1]
    clean = np.stack(
        [degradations.excerpt(test_set.speech[path], _SAMPLE_COUNT, rng) for path in target_paths]
    ).astype(float)
    for noise, source in _NOISES.items():
        noises = np.stack(
            [
                train_set.noise(source, _SAMPLE_COUNT, next(iter(train_set.speech)), rng)
                if source
                else degradations.excerpt(test_set.speech[competing_path], _SAMPLE_COUNT, rng)
                for _ in target_paths
            ]
        )
        # In speech-shaped noise the two masks are equivalent.
        masks = ["IBM"] if noise == "speech-shaped" else _MASKS
        for mask, (level, snr_db), rc_db in itertools.product(
            masks, _find_snrs_db(clean, noises).items(), _CRITERIA_DB
        ):
            processed = [
                _MASKS[mask](x, n, RATE, snr_db, rc_db)
                * 0.05
                / degradations.mix(x, n, snr_db).std()
                for x, n in zip(clean, noises, strict=True)
            ]
            yield (
                dict(zip(_CONDITION_COLUMNS, (noise, mask, level, rc_db), strict=True)),
                clean,
                np.stack(processed),
            )


def compute_mean_scores(
    clean: np.ndarray, processed: np.ndarray, models: dict[str, jaxstoi.SpeechModel]
) -> dict[str, float]:
    """Return each measure's mean over `processed`, without NaNs. `models` are NI-STOI's."""
    scores = {
        "STOI": jaxstoi.stoi(clean, processed, RATE),
        "ESTOI": jaxstoi.estoi(clean, processed, RATE),
        **{
            n: jaxstoi.ni_stoi(processed, RATE, reference=clean, model=m) for n, m in models.items()
        },
        "NI-STOI, all talkers, K = 1, self-guided": jaxstoi.ni_stoi(
            processed, RATE, model=models["NI-STOI, all talkers, K = 1"]
        ),
        "SRMR": jaxstoi.srmr(processed, RATE),
        "SRMR-norm": jaxstoi.srmr(processed, RATE, normalized=True),
    }
    return {name: pd.Series(np.asarray(values, float)).mean() for name, values in scores.items()}


def print_table(report: EvaluationReport) -> None:
    print(f"Target: {TARGET}. Without the competing talker, then with it.\n")
    print("| Measure | Conditions |" + " Pearson | RMSE | Kendall |" * 2 + "\n|---|" + "--:|" * 7)
    for name, rows in report.figures.set_index("group").groupby("measure", sort=False):
        cells = [
            f"{r.pearson:.3f} | {r.rmse:.1%} | {r.kendall:.3f}"
            for r in rows.loc[[FITTED, ALL]].itertuples()
        ]
        print(f"| {name} | {rows.points[FITTED]}, {rows.points[ALL]} | {' | '.join(cells)} |")


def plot_components(report: EvaluationReport, path: Path) -> None:
    """Save the paper's Fig. 4 to `path`: the RMSE in `report` for each number of components."""
    errors = report.figures[report.figures["group"] == FITTED].set_index("measure")["rmse"]
    figure = figures.create_figure(5, 3)
    axes = figure.subplots()
    for talkers, style in {"female": "o-", "all": "s--"}.items():
        values = [100 * errors[f"NI-STOI, {talkers} talkers, K = {k}"] for k in _COMPONENT_COUNTS]
        axes.semilogx(_COMPONENT_COUNTS, values, style, label=f"{talkers} talkers")
    axes.set_xticks(_COMPONENT_COUNTS, map(str, _COMPONENT_COUNTS))
    axes.set(xlabel="components K", ylabel="RMSE in %")
    axes.set_title(f"NI-STOI against {TARGET}", size="medium")
    axes.legend()
    figures.save_figure(figure, path)


def plot_conditions(table: pd.DataFrame, report: EvaluationReport, path: Path) -> None:
    """Save the paper's Fig. 5 to `path`: the target and NI-STOI in each condition of `table`."""
    name, figure = "NI-STOI, all talkers, K = 1", figures.create_figure(13, 5.2)
    axes_grid = figure.subplots(3, 7, sharex=True, sharey=True)
    ticks = ["UN", *(f"{rc_db}" if n % 2 else "" for n, rc_db in enumerate(_CRITERIA_DB[1:]))]
    for axes, ((noise, mask, level), rows) in zip(
        axes_grid.T.flat, table.groupby(_CONDITION_COLUMNS[:3], sort=False), strict=True
    ):
        axes.plot(100 * rows["score"].to_numpy(), "k.-", label=TARGET)
        axes.plot(
            100 * report.calibrations[name].on_host(rows[name].to_numpy()),
            "o-",
            ms=3,
            label=f"{name}, mapped",
        )
        axes.set_xticks(range(len(ticks)), ticks, size="small")
        axes.set(title=f"{noise}, {mask}", ylabel=level)
        axes.title.set(size="medium", visible=axes in axes_grid[0])
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("relative criterion in dB (UN: unprocessed)", size="medium")
    figure.supylabel("predicted % correct", size="medium")
    figures.save_figure(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/ and noise/")
    parser.add_argument("--sentences", type=int, default=30, help="in each condition")
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/pictures"))
    arguments = parser.parse_args()
    train_set, test_set = (Material.load(arguments.data, split) for split in ("train", "test"))
    models = fit_speech_models(arguments.data, train_set)
    table = pd.DataFrame(
        condition | compute_mean_scores(clean, processed, models)
        for condition, clean, processed in generate_conditions(
            train_set, test_set, arguments.sentences
        )
    )
    measures = list(table.columns.drop([*_CONDITION_COLUMNS, "STOI"]))
    table["score"] = _DANTALE.on_host(table["STOI"].to_numpy())
    report = jaxstoi.evaluate(
        table, measures=measures, leave_out={"noise": "one talker"}, resamples=0
    )
    print_table(report)
    arguments.output.mkdir(parents=True, exist_ok=True)
    plot_components(report, arguments.output / "components.png")
    plot_conditions(table, report, arguments.output / "conditions.png")


if __name__ == "__main__":
    main()
