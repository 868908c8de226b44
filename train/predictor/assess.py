"""Test `predict_stoi` on unseen talkers, languages, noises and rooms, and an unseen enhancer.

`python -m train.predictor.assess DATA VOICES [--model FILE] [--picture FILE]`
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxstoi
from jaxstoi.io.figures import create_figure, save_figure
from train.material import RATE, Material, read_voices
from train.predictor import trials

_MIXTURE_COUNT, _PROMPT_MIXTURE_COUNT, _ENHANCED_COUNT = 2000, 900, 300
_PROMPT_COUNT = 50  # long ones for each studio talker, and as many short ones
_LONG_PROMPT_SAMPLES = 4 * RATE
_BASELINES = ("ni_stoi", "srmr", "srmr_norm")
_METRICS = (*trials.METRICS, *_BASELINES)


def _read_prompts(directory: Path, is_long: bool) -> dict[str, np.ndarray]:
    return {
        f"{talker}/{index}": prompt
        for talker, prompts in read_voices(directory).items()
        for index, prompt in enumerate(
            [p for p in prompts if (p.size >= _LONG_PROMPT_SAMPLES) == is_long][:_PROMPT_COUNT]
        )
    }


def _score_mixtures(
    speech: trials.Speech, material: Material, count: int, model: jaxstoi.StoiPredictor | None
) -> pd.DataFrame:
    conditions, *pairs = trials.make_mixtures(speech, material, count)
    return conditions.join(trials.score_pairs(*pairs, model, _METRICS))


def _predict_from_condition(table: pd.DataFrame) -> pd.Series:
    """Return an oracle baseline for `table`: a cubic in the true SNR, for each noise and room."""

    def fit_cubic(rows: pd.DataFrame) -> pd.Series:
        return rows["snr_db"].map(np.polynomial.Polynomial.fit(rows["snr_db"], rows["stoi"], 3))

    return pd.concat(fit_cubic(rows) for _, rows in table.groupby("condition"))


def _score_groups(
    data: Path, material: Material, voices_directory: Path, model: jaxstoi.StoiPredictor | None
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name of each test group, and its table of true scores and those of `model`."""
    table = _score_mixtures(material.speech, material, _MIXTURE_COUNT, model)
    yield "All", table
    yield (
        "All, told the condition",
        table.assign(predicted_stoi=_predict_from_condition(table), predicted_estoi=np.nan),
    )
    yield "In babble", table[table["babble"]]
    yield "In other noise", table[~table["babble"]]
    yield "Without a room", table[~table["room"]]
    yield "In a room", table[table["room"]]
    prompts = _read_prompts(voices_directory, is_long=True)
    table = _score_mixtures(prompts, material, _PROMPT_MIXTURE_COUNT, model)
    yield "Other languages", table
    yield from table.groupby(table["name"].str.partition("/")[0])
    prompts = _read_prompts(voices_directory, is_long=False)
    yield "Short prompts", _score_mixtures(prompts, material, _PROMPT_MIXTURE_COUNT, model)
    table = trials.score_enhancer(
        material.speech, material, _ENHANCED_COUNT, trials.run_rnnoise, model
    )
    yield "RNNoise", table
    if (manifest := data / "enhanced" / "manifest.csv").exists():
        for column in ("noisy", "enhanced"):
            files = pd.read_csv(manifest).drop_duplicates(column)
            signals, references = (manifest.parent / files[name] for name in (column, "clean"))
            scores = jaxstoi.score(signals, reference=references, metrics=_METRICS, model=model)
            yield f"Enhancers' {'input' if column == 'noisy' else 'output'}", scores


def compute_statistics(scores: pd.DataFrame) -> dict[str, float]:
    statistics = {"rows": len(scores)}
    for name in ("stoi", "estoi"):
        errors = scores[f"predicted_{name}"] - scores[name]
        statistics[f"{name} r"] = scores[name].corr(scores[f"predicted_{name}"])
        statistics |= {f"{name} MAE": errors.abs().mean(), f"{name} bias": errors.mean()}
    baselines = (name for name in _BASELINES if name in scores)
    return statistics | {f"{name} r": scores["stoi"].corr(scores[name]) for name in baselines}


def print_table(rows: Mapping[Any, Mapping[str, float]]) -> None:
    print(pd.DataFrame(rows).T.round(3).to_string(), end="\n\n")


def print_gains(scores: pd.DataFrame) -> None:
    has_correct_sign = np.sign(scores["gain"]) == np.sign(scores["predicted_gain"])
    masks = {"gains": scores["gain"] > 0.02, "losses": scores["gain"] < -0.02}
    masks["both"] = masks["gains"] | masks["losses"]
    print_table(
        {n: {"rows": r.sum(), "right sign": has_correct_sign[r].mean()} for n, r in masks.items()}
    )


def print_artifacts(tables: Mapping[str, pd.DataFrame]) -> None:
    def summarize_table(table: pd.DataFrame) -> dict[str, float]:
        targets, estimates = table["stoi"], table["predicted_stoi"]
        changes = (estimates - tables["Clean"]["predicted_stoi"]).abs()
        return {
            "true": targets.mean(),
            **estimates.agg(["count", "mean", "min", "max"]),
            "MAE": (estimates - targets).abs().mean(),
            "under 0.65": (estimates < 0.65).mean(),
            "moved": changes.mean(),
            "at most": changes.max(),
            "within 0.05": (changes <= 0.05).mean(),
        }

    print_table({name: summarize_table(table) for name, table in tables.items()})


def _print_thresholds(groups: Mapping[str, pd.DataFrame]) -> None:
    """Print the precision and recall of selecting recordings in `groups` by predicted STOI."""
    rows: dict[Any, dict[str, float]] = {}
    for min_stoi in (0.7, 0.8, 0.9):
        for threshold in (min_stoi - 0.05, min_stoi, min_stoi + 0.05):
            row = rows[min_stoi, round(threshold, 2)] = {}
            for name in ("All", "Other languages", "RNNoise"):
                is_positive = groups[name]["stoi"] >= min_stoi
                is_selected = groups[name]["predicted_stoi"] >= threshold
                row |= {
                    f"{name}: precision": is_positive[is_selected].mean(),
                    f"{name}: recall": is_selected[is_positive].mean(),
                }
    print_table(rows)


def _plot_scores(table: pd.DataFrame, path: Path) -> None:
    figure = create_figure(8, 3.3)
    titles = {"ni_stoi": "NI-STOI", "predicted_stoi": "Predicted STOI"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for is_babble, rows in table.groupby("babble"):
            label = "in babble" if is_babble else "in other noise"
            axes.scatter(rows["stoi"], rows[name], s=4, alpha=0.45, linewidths=0, label=label)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.6)
        axes.set(xlim=(0.1, 1), ylim=(0.1, 1), xlabel="true STOI", ylabel=title)
    axes.legend(markerscale=3, loc="lower right")
    figure.suptitle("Without the clean speech, on unseen talkers, noises and rooms", size="medium")
    save_figure(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/, noise/ and rir/")
    parser.add_argument("voices", type=Path, help="the output of train.predictor.voices")
    parser.add_argument("--model", type=jaxstoi.StoiPredictor.load)
    parser.add_argument("--picture", type=Path, help="a PNG file to draw the mixtures in")
    arguments = parser.parse_args()
    material, model = Material.load(arguments.data, "test"), arguments.model

    voices_directory = arguments.voices / "test"
    groups = dict(_score_groups(arguments.data, material, voices_directory, model))
    if arguments.picture:
        _plot_scores(groups["All"], arguments.picture)
    print_table({name: compute_statistics(rows) for name, rows in groups.items()})
    print_gains(groups["RNNoise"])
    _print_thresholds(groups)
    for speech in (material.speech, _read_prompts(voices_directory, is_long=True)):
        print_artifacts(trials.score_artifacts(list(speech.values()), model))
    noise_only_rows = {}
    for name, signals in trials.generate_noise_only(material):
        table = jaxstoi.score(signals, sample_rate=RATE, model=model)
        estimates = table["predicted_stoi"]
        noise_only_rows[name] = {
            **estimates.agg(["mean", "min", "max"]),
            "under 0.45": (estimates < 0.45).mean(),
            "NI-STOI": table["ni_stoi"].mean(),
        }
    print_table(noise_only_rows)


if __name__ == "__main__":
    main()
