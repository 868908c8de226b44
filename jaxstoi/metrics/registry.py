"""The name and metadata of every metric, without its code. This module imports no JAX."""

import importlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxstoi.errors import format_option

if TYPE_CHECKING:
    from jaxstoi.engine.measure import Request, Setup


class MetricSpec(NamedTuple):
    """One metric. Those that name the same `module` are computed together, unless `is_function`."""

    module: str  # within `jaxstoi.metrics`; it has a function `configure(request)`
    heading: str  # in a paper's table
    minimum: float = -1.0  # the range of its scores
    maximum: float = 1.0
    floor: float = 0.0  # what a missing or silent output counts as
    model: str = ""  # the kind of model that it takes: a key of `MODELS`
    default_model_note: str = ""  # what the command's summary says if no model was given
    is_function: bool = False  # whether it is a Python function, with no array form or gradient
    options: tuple[str, ...] = ()  # that its `configure` reads from the request, beside a model
    variant: tuple[str, ...] = ()  # a boolean option, and the metric that this option selects
    # For a metric whose scale depends on the reference's sample rate: the name of that scale.
    get_mode: Callable[[float], str] | None = None


# This module always runs in `score`, for `speech_seconds`.
ACTIVITY_DETECTION_MODULE = "stoi.metrics"
PESQ_NARROW_BAND_RATE = 8000

_STOI = ACTIVITY_DETECTION_MODULE
_NI_STOI_FIELDS: dict[str, Any] = {"model": "speech_model", "options": ("full_scale_db_spl", "key")}
_AUDITORY_FIELDS: dict[str, Any] = {
    "minimum": 0.0,
    "options": ("audiogram", "full_scale_db_spl", "key", "noise"),
}
_OPINION_SCORE_FIELDS: dict[str, Any] = {
    "minimum": -0.5,
    "maximum": 5.0,
    "floor": 1.0,
    "is_function": True,
}

# The names are also a result table's columns. Earlier ones take priority for the better ear.
METRICS = {
    "stoi": MetricSpec(_STOI, "STOI", variant=("extended", "estoi")),
    "estoi": MetricSpec(_STOI, "ESTOI"),
    "predicted_stoi": MetricSpec(_STOI, "Predicted STOI", model="stoi_predictor"),
    "predicted_estoi": MetricSpec(_STOI, "Predicted ESTOI", model="stoi_predictor"),
    "ni_stoi_refvad": MetricSpec(_STOI, "NI-STOI (reference VAD)", **_NI_STOI_FIELDS),
    "ni_stoi": MetricSpec(_STOI, "NI-STOI", **_NI_STOI_FIELDS),
    "avintell": MetricSpec(
        "avintell.avintell",
        "AVIntell",
        minimum=0.0,
        model="avintell",
        default_model_note=(
            "Without --model, avintell predicts a speech recogniser, not what people understand."
        ),
        options=("covariates",),
    ),
    "whisper_similarity": MetricSpec(
        "whisper.similarity", "Whisper similarity", model="whisper_encoder"
    ),
    "srmr": MetricSpec("srmr.srmr", "SRMR", 0.0, math.inf, variant=("normalized", "srmr_norm")),
    "srmr_norm": MetricSpec("srmr.srmr", "SRMR-norm", 0.0, math.inf),
    "si_sdr": MetricSpec("si_sdr", "SI-SDR (dB)", -100.0, 100.0, -100.0, options=("zero_mean",)),
    "haspi": MetricSpec("auditory.haspi", "HASPI", maximum=1.06, **_AUDITORY_FIELDS),
    "hasqi": MetricSpec("auditory.hasqi", "HASQI", **_AUDITORY_FIELDS),
    "mbstoi": MetricSpec("mbstoi", "MBSTOI"),
    "pesq": MetricSpec(
        "packages",
        "PESQ",
        get_mode=lambda rate: "narrow-band" if rate == PESQ_NARROW_BAND_RATE else "wide-band",
        **_OPINION_SCORE_FIELDS,
    ),
    "dnsmos": MetricSpec("packages", "DNSMOS", **_OPINION_SCORE_FIELDS),
}
ARRAY_METRICS = tuple(name for name, spec in METRICS.items() if not spec.is_function)
# For each kind of model: its class in `jaxstoi`, and the metric that it adds to the default ones.
MODELS = {
    "speech_model": ("SpeechModel", "ni_stoi"),
    "stoi_predictor": ("StoiPredictor", "predicted_stoi"),
    "avintell": ("AVIntell", "avintell"),
    "whisper_encoder": ("WhisperEncoder", "whisper_similarity"),
}
INTRUSIVE_DEFAULTS = ("stoi", "estoi", "ni_stoi")
NON_INTRUSIVE_DEFAULTS = ("ni_stoi", "predicted_stoi")
COMPARISON_DEFAULTS = ("stoi", "estoi", "si_sdr")  # with references
FULL_SCALE_DB_SPL = 100.0  # by default, the sound level of a signal whose RMS is 1
SPEECH_DB_SPL = (40.0, 95.0)  # the levels of a reference that `score` gives to an auditory model
MAX_DB_SPL = 140.0  # of a degraded signal in `score`: about the peak of the strongest hearing aids
AUDIOGRAM_METRIC = "haspi"  # the metric that an audiogram adds to the default ones
AUDIOGRAM_METRICS = tuple(name for name, spec in METRICS.items() if "audiogram" in spec.options)
WORST_STRETCH_METRIC = "predicted_stoi"  # the metric that `worst_stretch` adds and evaluates
WORST_STRETCH = ("worst_stoi", "worst_start", "worst_end")  # its estimate, and its span in seconds

CALIBRATED_SUFFIX = "_calibrated"  # of the column that has a score as a proportion of words correct
SCORE_COLUMNS = (*METRICS, *(name + CALIBRATED_SUFFIX for name in METRICS))


def format_hearing_note(metrics: Iterable[str], level: float | None, audiogram: object) -> str:
    """Return a note on the `level` and `audiogram` of any auditory `metrics`, or else ""."""
    names = " and ".join(name for name in metrics if name in AUDIOGRAM_METRICS)
    if not names:
        return ""
    listener = f" to normal ears ({format_option('audiogram')})" if audiogram is None else ""
    return (
        f"For {names}, a signal whose RMS is 1 was played at {level:g} dB SPL "
        f"({format_option('full_scale_db_spl')}){listener}."
    )


def configure_module(module: str, request: "Request") -> "Setup":
    """Import `module` from `jaxstoi.metrics`, and have it set up the metrics of `request`."""
    return importlib.import_module(f"jaxstoi.metrics.{module}").configure(request)


def get_option_names(name: str) -> tuple[str, ...]:
    """Return the options of the metric `name`. Raises ValueError if it has no array form."""
    if name not in ARRAY_METRICS:
        raise ValueError(
            f"there is no metric {name!r} for arrays; choose from {', '.join(ARRAY_METRICS)}"
        )
    spec = METRICS[name]
    names = (*spec.options, *spec.variant[:1])
    return (*names, "model") if spec.model else names


def validate_options(name: str, options: Mapping[str, object]) -> None:
    """Raise if the metric `name` or one of `options` is unknown, without starting JAX."""
    option_names = get_option_names(name)
    for option in options:
        if option not in option_names:
            choices = ", ".join(option_names) or "none"
            raise TypeError(f"{name} has no option {option!r}; its options are: {choices}")


def build_measure(name: str, options: Mapping[str, object]) -> "Setup":
    """Return a setup for arrays, whose measure has the metric `name` as its first column."""
    from jaxstoi.engine.measure import Request  # `jaxstoi --help` does not import NumPy

    validate_options(name, options)
    spec, options = METRICS[name], dict(options)
    if spec.variant and options.pop(spec.variant[0], False):
        name = spec.variant[1]
    if "model" in options:
        options[spec.model] = options.pop("model")
    return configure_module(spec.module, Request((name,), options))
