"""What a scoring run computes: its metrics, models and options, validated before it starts."""

import inspect
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxstoi.corpus import schema
from jaxstoi.corpus.preprocessing.plans import Align, PreprocessingOptions
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.engine.inputs import validate_min_length
from jaxstoi.engine.measure import Measure, Request, Setup
from jaxstoi.errors import format_option
from jaxstoi.io.cells import parse_names
from jaxstoi.io.columns import format_columns
from jaxstoi.metrics import registry

if TYPE_CHECKING:
    import os

    from numpy.typing import ArrayLike


class Model(Protocol):
    """A metric's model, or a `Calibration`."""

    @property
    def kind(self) -> str: ...


class AudiogramLike(Protocol):
    """An `Audiogram`, or another library's, such as pyclarity's."""

    @property
    def levels(self) -> "ArrayLike": ...

    @property
    def frequencies(self) -> "ArrayLike": ...


# The arguments `metrics`, `model` and `audiogram` of `score`.
type MetricsArgument = str | Measure | Iterable[str | Measure]
type ModelArgument = Model | Sequence[Model] | None
type AudiogramArgument = (
    AudiogramLike | ArrayLike | str | os.PathLike[str] | Mapping[Any, AudiogramArgument] | None
)


class Settings(NamedTuple):
    """Everything but the audio that a row's values depend on."""

    metrics: dict[str, Measure]  # in the table's order, each with the measure that computes it
    setups: list[Setup]  # the one that detects activity comes first
    options: PreprocessingOptions
    calibrations: dict[str, Any]  # by metric

    @property
    def intrusive_metrics(self) -> list[str]:
        return [name for name, m in self.metrics.items() if m.columns[name] == "reference"]

    @property
    def value_columns(self) -> list[str]:
        """The names of a row's numbers, in the journal's order."""
        padded = (name + schema.PADDED_SUFFIX for name in self.intrusive_metrics)
        return [*self.metrics, *schema.ROW_FIELDS, *padded]

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, to tell whether two runs are the same."""
        options = self.options
        metrics = [name for name in self.metrics if name not in registry.WORST_STRETCH]
        return {
            "metrics": metrics,
            **({"worst_stretch": True} if len(metrics) < len(self.metrics) else {}),
            **{name: value for setup in self.setups for name, value in setup.describe().items()},
            "channel": None if options.channel is None else int(options.channel),
            "align": options.align,
            **({"sources": list(options.sources)} if options.sources else {}),
            "window": None if options.window is None else float(options.window),
            "hop": None if options.hop is None else float(options.hop),
        }


def _split_models(model: Any) -> tuple[dict[str, Any], list[Any]]:
    """Return the models in the argument `model` by kind, and its calibrations."""
    models = model if isinstance(model, list | tuple) else [] if model is None else [model]
    kinds = [getattr(model, "kind", None) for model in models]
    if not set(kinds) <= {*registry.MODELS, "calibration"}:
        type_names = format_columns([type(model).__name__ for model in models])
        raise TypeError(
            f"model must be a {', '.join(name for name, _ in registry.MODELS.values())} or "
            f"Calibration, or a list of those; got {type_names}. Their `load` reads one from a file"
        )
    if duplicates := [kind for kind in registry.MODELS if kinds.count(kind) > 1]:
        raise ValueError(
            "there is more than one model of a kind, and each metric takes only one; got "
            f"{kinds.count(duplicates[0])} of kind {duplicates[0]}"
        )
    calibrations = [model for model in models if model.kind == "calibration"]
    return {model.kind: model for model in models if model.kind != "calibration"}, calibrations


def list_implied_metrics(model: ModelArgument, audiogram: AudiogramArgument) -> list[str]:
    """Return the metrics that the arguments `model` and `audiogram` add to the default ones."""
    models, calibrations = _split_models(model)
    names = [metric for kind, (_, metric) in registry.MODELS.items() if kind in models]
    names += filter(None, (calibration.metric for calibration in calibrations))
    return names if audiogram is None else [*names, registry.AUDIOGRAM_METRIC]


def _assign_calibrations(calibrations: list[Any], metrics: Sequence[str]) -> dict[str, Any]:
    by_metric = {}
    for calibration in calibrations:
        if calibration.metric is None and len(metrics) > 1:
            raise ValueError(
                "a calibration does not say which metric it maps: ask for only that one"
            )
        name = calibration.metric or metrics[0]
        if name not in metrics or name in by_metric:
            cause = "has another" if name in by_metric else "is not among the metrics"
            raise ValueError(f"there is a calibration for {name}, which {cause}")
        by_metric[name] = calibration
    return by_metric


def parse_metrics(metrics: MetricsArgument) -> dict[str, Measure | None]:
    """Return the argument `metrics` by column. Only a custom measure has a `Measure` yet."""
    parsed: dict[str, Measure | None] = {}
    for metric in [metrics] if isinstance(metrics, str | Measure) else metrics:
        if isinstance(metric, str):
            names, measure = [name.lower().replace("-", "_") for name in parse_names(metric)], None
        elif isinstance(metric, Measure) and metric.function:
            names, measure = list(metric.columns), metric
        else:
            raise TypeError(f"a metric is a name or a Measure.from_function(...); got {metric!r}")
        for name in names:
            if parsed.setdefault(name, measure) is not measure or (
                measure and name in schema.NON_METRIC_COLUMNS
            ):
                raise ValueError(f"the name {name!r} is taken: give your measure another")
    return parsed


def _build_custom_setup(measure: Measure) -> Setup:
    """Return the setup of a custom `measure`, with a checksum of its function's source code.

    So a run whose function has been edited since cannot be resumed.
    """
    function: Any = getattr(measure.function, "func", measure.function)  # inside a `partial`
    try:
        text = inspect.getsource(function)
    except (OSError, TypeError):
        text = getattr(function, "__qualname__", type(function).__qualname__)
    return Setup(
        measure, describe=lambda: {f"the code of {measure.first_column}": zlib.crc32(text.encode())}
    )


def _group_metrics(metrics: Mapping[str, Measure | None]) -> dict[tuple[str, str], list[str]]:
    """Return the registry's `metrics` by their module, and for a function also by its name."""
    groups: dict[tuple[str, str], list[str]] = {(registry.ACTIVITY_DETECTION_MODULE, ""): []}
    for name in [name for name, custom in metrics.items() if not custom] if metrics else [""]:
        if not (spec := registry.METRICS.get(name)):
            raise ValueError(
                f"there is no metric {name!r}; choose from {', '.join(registry.METRICS)}"
            )
        groups.setdefault((spec.module, name if spec.is_function else ""), []).append(name)
    return groups


def resolve_settings(
    table: RecordingTable,
    saved_settings: Mapping[str, Any],
    metrics: MetricsArgument | None = None,
    *,
    model: ModelArgument = None,
    full_scale_db_spl: float | None = registry.FULL_SCALE_DB_SPL,
    key: "ArrayLike | None" = None,
    audiogram: AudiogramArgument = None,
    worst_stretch: bool = False,
    align: Align | None = None,
    **preprocessing: Any,
) -> Settings:
    """Return the settings for scoring `table`, from the arguments of `score` with these names.

    `saved_settings` are those of a resumed run, and give the defaults of `metrics` and `align`.
    """
    models, calibrations = _split_models(model)
    if metrics is None:
        names = (
            registry.INTRUSIVE_DEFAULTS if table.has_references else registry.NON_INTRUSIVE_DEFAULTS
        )
        metrics = saved_settings.get("metrics") or [*names, *list_implied_metrics(model, audiogram)]
    selected = parse_metrics(metrics)
    if adds_stretch := worst_stretch or saved_settings.get("worst_stretch"):
        selected = parse_metrics(
            [*(m or n for n, m in selected.items()), registry.WORST_STRETCH_METRIC]
        )
    groups = _group_metrics(selected)
    if adds_stretch:
        selected |= dict.fromkeys(registry.WORST_STRETCH)
        groups[registry.METRICS[registry.WORST_STRETCH_METRIC].module, ""] += registry.WORST_STRETCH
    if audiogram is not None and not selected.keys() & registry.AUDIOGRAM_METRICS:
        names_text, option = " and ".join(registry.AUDIOGRAM_METRICS), format_option("metrics")
        raise ValueError(f"an audiogram is for {names_text}, and neither is among the {option}")

    arguments = {
        **models,
        "full_scale_db_spl": full_scale_db_spl,
        "key": key,
        "audiogram": audiogram,
    }
    requests = [
        (module, Request(tuple(n), arguments, table.columns)) for (module, _), n in groups.items()
    ]
    setups = [registry.configure_module(*request) for request in requests]
    setups += map(_build_custom_setup, filter(None, selected.values()))
    roles = {name: role for setup in setups for name, role in setup.measure.columns.items()}
    for name in selected:
        if roles[name] == "reference" and not table.has_references:
            raise ValueError(
                f"{name} needs a reference, and none was given: add {format_option('reference')}, "
                "or choose a metric that needs none"
            )
    options = PreprocessingOptions(
        tuple(sorted(set(roles.values()))),
        table.has_references,
        align=saved_settings.get("align", "auto") if align is None else align,
        sources=table.sources,
        is_binaural=any(setup.measure.is_binaural for setup in setups),
        is_per_ear=any(setup.has_inputs_by_ear for setup in setups),
        has_files=not table.in_memory,
        **preprocessing,
    )
    # Only now is it known in which signals the first module must detect speech.
    request = requests[0][1]._replace(activity_roles=options.activity_roles)
    setups[0] = registry.configure_module(requests[0][0], request)
    measures = {name: setup.measure for setup in setups for name in setup.measure.columns}
    for measure in measures.values():
        for role, (shape, sample_rate) in table.array_shapes.items():
            validate_min_length(measure, shape, role, sample_rate)
    by_metric = _assign_calibrations(calibrations, list(selected))
    return Settings({name: measures[name] for name in selected}, setups, options, by_metric)
