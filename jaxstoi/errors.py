"""Typed errors of a recording, and the wording of advice for Python or the command line."""

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Iterator

_is_command_line = contextvars.ContextVar("is_command_line", default=False)


@contextlib.contextmanager
def use_command_line_wording() -> Iterator[None]:
    """Make `format_option` return command-line flags within the block."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def format_option(argument: str, flag: str = "") -> str:
    """Return an option as the caller writes it, for use in a message.

    Args:
        argument: The keyword argument in Python, such as `channel` or `align='always'`.
        flag: The command-line form, if it does not follow from `argument`.

    Example:
        >>> format_option("overwrite=True")
        '`overwrite=True`'
        >>> with use_command_line_wording():
        ...     format_option("score_max=100")
        '--score-max 100'
    """
    if not _is_command_line.get():
        return f"`{argument}`"
    name, _, value = argument.removesuffix("=True").partition("=")
    return flag or f"--{name.replace('_', '-')} {value.strip("'")}".strip()


class ErrorRole(enum.StrEnum):
    """What caused an error. It decides how the missing score counts in a mean."""

    REFERENCE = "reference"
    OUTPUT = "output"
    LIMIT = "limit"  # of a metric


class ErrorCode(enum.StrEnum):
    """Why a score is missing. The values are stored in result tables and journals."""

    MISSING = "missing"
    UNREADABLE = "unreadable"
    EMPTY = "empty"
    TRUNCATED = "truncated"
    CORRUPT = "corrupt"
    UNSUPPORTED = "unsupported"
    CHANGED = "changed"
    UNMATCHED = "unmatched"
    AMBIGUOUS = "ambiguous"
    CHANNEL_REQUIRED = "channel_required"
    CHANNEL_COUNT = "channel_count"
    DIFFERENT_TALKERS = "different_talkers"
    PAST_END = "past_end"
    LOW_COVERAGE = "low_coverage"
    LENGTH_MISMATCH = "length_mismatch"
    VARYING_LAG = "varying_lag"
    NOT_FINITE = "not_finite"
    SILENT = "silent"
    TOO_LITTLE_SPEECH = "too_little_speech"
    TOO_SHORT = "too_short"
    TOO_LONG = "too_long"
    WRONG_LEVEL = "wrong_level"
    METRIC_FAILED = "metric_failed"
    UNKNOWN = "unknown"  # in a result table that had no codes


# By code: a template, and the options that it names.
_ADVICE = {
    ErrorCode.CHANNEL_REQUIRED: ("select a channel with {}", "channel"),
    ErrorCode.DIFFERENT_TALKERS: ("match them with {}, or score one with {}", "sources", "channel"),
    ErrorCode.VARYING_LAG: ("score it unaligned with {}", "align='never'"),
    ErrorCode.TOO_LONG: ("score it in parts with {}", "window"),
    ErrorCode.WRONG_LEVEL: (
        "give the level of a signal whose RMS is 1 with {}",
        "full_scale_db_spl",
    ),
}


@dataclasses.dataclass(eq=False)
class AudioError(ValueError):
    """Why some audio cannot be scored. `str` makes the message, in the caller's terms.

    Attributes:
        code: The kind of error.
        detail: What is wrong. Until `with_subject` is called, it completes "the file ...".
        role: What caused the error. A decoder does not know, and leaves the default.
    """

    code: ErrorCode
    detail: str
    role: ErrorRole = ErrorRole.OUTPUT

    def __str__(self) -> str:
        if self.code not in _ADVICE:
            return self.detail
        template, *arguments = _ADVICE[self.code]
        return f"{self.detail}: {template.format(*map(format_option, arguments))}"

    @property
    def qualified_code(self) -> str:
        """`ROLE:CODE`, as in a result table's column `error_code`."""
        return f"{self.role}:{self.code}"

    def with_subject(self, subject: str, signal_name: str = "degraded") -> "AudioError":
        """Return a copy about `subject`, such as "the file", with the role of that signal."""
        role = ErrorRole.REFERENCE if signal_name == "reference" else ErrorRole.OUTPUT
        return AudioError(self.code, f"{subject} {self.detail}", role)
