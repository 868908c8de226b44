"""The configuration of an AVIntell network: everything except its weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array

from jaxstoi.engine.measure import Role
from jaxstoi.metrics.avintell import spectrogram
from jaxstoi.metrics.avintell.covariates import Covariate
from jaxstoi.metrics.avintell.spans import SILENCE_THRESHOLD, normalize_span_levels
from jaxstoi.metrics.whisper.encoder import EncoderName

MOSA = "mosa-net-plus"
WHISPER_PRESETS = ("whisper", MOSA)
PRESETS = ("default", "paper", *WHISPER_PRESETS)


class NetworkConfig(NamedTuple):
    """The arguments of `AVIntell`, which documents them. Model files store the field names."""

    preset: str
    reference: bool
    convolutions: int
    covariates: tuple[Covariate, ...]
    shapes: bool = False
    encoder: EncoderName | None = None

    @property
    def roles(self) -> tuple[Role, ...]:
        """The towers' signals, in the order in which their features are concatenated."""
        return ("degraded", "reference") if self.reference else ("degraded",)

    @property
    def activity_role(self) -> Role:
        """The signal that must not be silent."""
        return self.roles[-1]

    @property
    def fixed_length(self) -> int | None:
        """The sample count that every utterance is padded or cropped to, if any."""
        return spectrogram.PAPER_LENGTH if self.preset == "paper" else None

    @property
    def feature_width(self) -> int:
        """The number of Whisper features that the network gets with each frame."""
        return self.encoder.width if self.encoder else 0

    def compute_powers(
        self, signals: Mapping[Role, Array], span_ids: Array
    ) -> tuple[list[Array], Array]:
        """Return the power spectra of `signals`, (rows, frames, 257), and a mask of scored frames.

        The mask excludes padding, where `span_ids` is -1, and silent spans.
        """
        powers = [spectrogram.compute_powers(signals[role]) for role in self.roles]
        if self.fixed_length:
            return powers, span_ids >= 0
        normalized, levels = zip(
            *(normalize_span_levels(power, span_ids) for power in powers), strict=True
        )
        return list(normalized), (span_ids >= 0) & (levels[-1] > SILENCE_THRESHOLD)

    def to_settings(self) -> dict[str, Any]:
        """Return the fields as JSON values, without the optional ones that are unset."""
        fields = self._asdict() | {
            "covariates": [c._asdict() | {"levels": list(c.levels)} for c in self.covariates],
            "encoder": self.encoder._asdict() if self.encoder else None,
        }
        return {name: v for name, v in fields.items() if v or name not in self._field_defaults}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "NetworkConfig":
        """Parse `settings`, as `to_settings` returns them."""
        covariates = tuple(
            Covariate(**fields | {"levels": tuple(fields["levels"])})
            for fields in settings["covariates"]
        )
        encoder = EncoderName(**settings["encoder"]) if "encoder" in settings else None
        return cls(**{**settings, "covariates": covariates, "encoder": encoder})
