"""What to score for some recordings: which channels, against what, and over which windows."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstoi.corpus.preprocessing import alignment
from jaxstoi.corpus.preprocessing.lags import find_on_time_pairs
from jaxstoi.corpus.preprocessing.plans import (
    BINAURAL,
    CHANNEL_RECORD_DTYPE,
    DEFAULT_RECORD,
    ITEM_KINDS,
    MAX_UNCOVERED_SECONDS,
    MIN_WINDOW_SECONDS,
    PADDED_SUFFIX,
    Plan,
    PreprocessingOptions,
    Recording,
    is_incomplete,
)
from jaxstoi.corpus.preprocessing.separation import find_output_order
from jaxstoi.corpus.preprocessing.shifting import (
    Lag,
    ShiftedPair,
    describe_lag,
    get_final_lag,
    have_equal_durations,
)
from jaxstoi.corpus.preprocessing.signals import Signal, open_signals
from jaxstoi.engine.audio import Audio, Batch, get_sizes_and_rates
from jaxstoi.engine.measure import BOTH_EARS, Role
from jaxstoi.errors import AudioError, ErrorCode, ErrorRole
from jaxstoi.io.addresses import Span
from jaxstoi.io.audio.refs import AudioReader, locate_span
from jaxstoi.io.audio.spool import SpoolRequiredError

_BATCH_RECORDINGS, _BATCH_SAMPLES = 32, 2**22  # the most that are opened before any is aligned


def _split_into_windows(
    start: int, stop: int, rate: int, options: PreprocessingOptions
) -> list[tuple[int, int]]:
    """Return the sample indices of each window from `start` to `stop`, at `rate` Hz.

    A short final window is merged into the previous one.
    """
    if (window := options.window) is None:
        return [(start, stop)]
    hop = options.hop or window
    last_start = (stop - start) / rate - min(MIN_WINDOW_SECONDS, hop) - (window - hop)
    count = max(1, math.floor(last_start / hop + (1e-9 if hop < window else 0)) + 1)
    starts = [start + round(n * hop * rate) for n in range(count)]
    stops = [start + round(((n + 1) * hop + (window - hop)) * rate) for n in range(count - 1)]
    return list(zip(starts, [*stops, stop], strict=True))


def _select_smallest(lags: Mapping[int, Lag], reference: Audio | None) -> Lag:
    return min(lags.values(), key=lambda lag: abs(get_final_lag(lag, reference)))


def _get_reference_end(reference: Audio | None, segment: Span | None) -> float:
    """Return the end in seconds of `segment`, or else of `reference`.

    A row that reaches the end of its output must cover the reference up to that time.
    """
    return segment[1] if segment else reference.seconds if reference else 0.0


def _check_reference_end(
    reference: Audio, stop: float, lags: Mapping[int, Lag]
) -> AudioError | None:
    """Return an error if a segment that ends at `stop` s of the output is past `reference`."""
    try:
        locate_span(
            reference, (0.0, stop - max(get_final_lag(n, reference) for n in lags.values()))
        )
    except AudioError as error:
        return error.with_subject("the reference file", "reference")
    return None


def _get_window_fields(span: tuple[int, int], sample_rate: int) -> dict[str, float]:
    return {"window_start": span[0] / sample_rate, "window_end": span[1] / sample_rate}


def _check_two_ears(**signals: Signal | None) -> AudioError | None:
    for role, signal in signals.items():
        if isinstance(signal, Audio) and (count := signal.channels) != 2:
            channels = "1 channel" if count == 1 else f"{count} channels"
            detail = f"has {channels}, and a binaural measure needs two: the left ear and the right"
            error = AudioError(ErrorCode.CHANNEL_COUNT, detail)
            return error.with_subject(f"the {role} signal", role)
    return None


class _OpenRecording(NamedTuple):
    references: list[Any]  # each a `Signal`, or None
    outputs: list[Any]
    window: Span | None
    fields: dict[str, Any]  # of all its records

    def get_plain_pair(self) -> tuple[Audio, Audio] | None:
        """Return the signals if they are in memory, mono, equally long, and scored whole."""
        pair = self.references[0], self.outputs[0]
        for audio in pair:
            if not isinstance(audio, Audio) or audio.channels > 1 or callable(audio.source):
                return None
        return pair if self.window is None and have_equal_durations(*pair) else None


class _Planner:
    """Opens and aligns one recording after another, and collects their items."""

    def __init__(self, options: PreprocessingOptions, reader: AudioReader) -> None:
        self._options, self._reader = options, reader
        self._aligner = alignment.Aligner(options)
        self._last_target: Any = None
        self._reset_plan()

    def _reset_plan(self) -> None:
        roles = BOTH_EARS if self._options.is_binaural else BOTH_EARS[:2]
        self._signals: dict[Role, list[Audio | None]] = {role: [] for role in roles}
        self._errors: list[dict[str, AudioError]] = []
        self.records: list[tuple[Any, ...]] = []
        self._reader.decoded_sample_count = 0

    def take_plan(self) -> Plan:
        plan = Plan(np.array(self.records, CHANNEL_RECORD_DTYPE), self._signals, self._errors)
        self._reset_plan()
        return plan

    def _add_item(self, *signals: Audio | None) -> int:
        """Add `signals`, in the order of `BOTH_EARS`, and return their item's index."""
        for column, audio in itertools.zip_longest(self._signals.values(), signals):
            if audio and callable(audio.source):
                self._reader.decoded_sample_count += audio.size
                with contextlib.suppress(AudioError):  # it is reported with the item's scores
                    # A segment of a long file is read now. Windows are read as they are scored.
                    audio = audio if self._options.window else audio.load_if_short()
            column.append(audio)
        return len(self._signals["degraded"]) - 1

    def _add_record(self, fields: dict[str, Any]) -> None:
        self.records.append(tuple((DEFAULT_RECORD | fields).values()))

    def open_recording(self, recording: Recording) -> _OpenRecording:
        options, error = self._options, recording.error
        fields = {"recording_index": recording.recording_index, "stamp": recording.compute_stamp()}
        outputs: list[Any] = [error]
        references: list[Any] = [None]
        if not (error and error.role is ErrorRole.OUTPUT):
            outputs = open_signals(self._reader, recording.outputs, "degraded", options)
        # A missing output needs no probe if another system's row has just tried its reference.
        previous, self._last_target = self._last_target, (recording.references, recording.window)
        is_probed = error and error.code is ErrorCode.MISSING and previous == self._last_target
        if options.has_references and error and error.role is ErrorRole.REFERENCE:
            references = [error]
        elif (
            options.has_references
            and not is_probed
            and (recording.references[0].source != "" or any(isinstance(s, Audio) for s in outputs))
        ):
            references = open_signals(self._reader, recording.references, "reference", options)
        window = recording.outputs[0].resolve_window(recording.window, outputs[0])
        return _OpenRecording(references, outputs, window, fields)

    def _add_plain_pair(self, recording: _OpenRecording) -> None:
        (reference,), (output,), _, fields = recording
        item = self._add_item(reference, output)
        fields |= {"seconds": output.seconds, "coverage": 1.0}
        fields |= {"reference_seconds": reference.seconds, "reference_rate": reference.sample_rate}
        self._add_record(fields | dict.fromkeys(self._options.activity_roles, item))

    def add_recordings(self, recordings: Sequence[_OpenRecording]) -> None:
        """Add `recordings`. Their whole mono pairs are screened together, which is faster."""
        options = self._options
        is_screened = options.checks_alignment and options.scores_whole_channels
        pairs = [recording.get_plain_pair() if is_screened else None for recording in recordings]
        is_on_time = iter(find_on_time_pairs(list(filter(None, pairs))))
        for recording, pair in zip(recordings, pairs, strict=True):
            if not pair:
                self._add_recording(recording)
            elif next(is_on_time):
                self._add_plain_pair(recording)
            else:
                self._add_pair(*pair, None, recording.fields, is_screened=True)

    def _add_recording(self, recording: _OpenRecording) -> None:
        options, (references, outputs, window, fields) = self._options, recording
        if not (count := len(options.sources)):
            self._add_pair(references[0], outputs[0], window, fields)
            return
        outputs, references = (side * (count // len(side)) for side in (outputs, references))
        order: Sequence[int] = range(count)
        if outputs[0] is not outputs[1]:  # otherwise it is the mixture, for every source
            order = find_output_order(references, outputs, may_shift=options.align != "never")
        for reference, index in zip(references, order, strict=True):
            self._add_pair(reference, outputs[index], window, fields | {"channel": index})

    def _align_pair(
        self,
        reference: Audio,
        degraded: Audio,
        channels: Sequence[int],
        segment: Span | None,
        is_screened: bool,
    ) -> tuple[Audio, Audio, alignment.Alignment]:
        """Align `reference` and `degraded` with `Aligner`, and count the samples it decodes."""
        x, y, result = self._aligner.align_pair(reference, degraded, channels, segment, is_screened)
        for before, after in ((reference, x), (degraded, y)):
            if callable(before.source) and isinstance(after.source, np.ndarray):
                self._reader.decoded_sample_count += after.source.size
        return x, y, result

    def _add_probes(
        self, reference: Audio, window: Span | None, errors: Mapping[str, AudioError]
    ) -> dict[str, Any]:
        """Pair `reference` with itself, to learn whether any output could have been scored."""
        if errors["reference"].role is not ErrorRole.OUTPUT or self._options.window:
            return {}
        start, stop = (round(t * reference.sample_rate) for t in window or (0, reference.seconds))
        channel = self._options.channel or 0
        items = {
            "reference": self._add_item(*(reference.cut(start, stop, channel) for _ in range(2)))
        }
        if self._options.is_binaural and reference.channels == 2:
            items[BINAURAL] = self._add_item(
                *(reference.cut(start, stop, ear) for ear in (0, 0, 1, 1))
            )
        return items | {"is_probe": True}

    def _add_pair(
        self,
        reference: Signal | None,
        degraded: Signal,
        window: Span | None,
        fields: dict[str, Any],
        is_screened: bool = False,
    ) -> None:
        """Add the records of one pair, which all have these `fields`.

        `is_screened` says that `find_on_time_pairs` has rejected the pair already.
        """
        options, errors = self._options, dict[str, AudioError]()
        try:
            span = locate_span(degraded, window) if isinstance(degraded, Audio) else (0, 0)
        except AudioError as error:
            degraded = error.with_subject("the degraded file")
        if isinstance(degraded, AudioError):
            errors = dict.fromkeys(("degraded", "reference"), degraded)
        else:
            count = 2 if options.is_per_ear and not options.sources else degraded.channels
            channels = list(range(count)) if options.channel is None else [options.channel]
            lags: Mapping[int, Lag] = dict.fromkeys(channels, math.nan)
            if isinstance(reference, Audio):
                reference, degraded, result = self._align_pair(
                    reference, degraded, channels, window, is_screened
                )
                lags = result.lags
                fields = fields | {"suspected_lag_ms": round(1000 * result.suspected_lag, 1)}
                if result.error and not (window and result.allows_segments):
                    errors = {"reference": result.error}
                elif window:
                    stop = span[1] / degraded.sample_rate
                    reference = _check_reference_end(reference, stop, lags) or reference
        if isinstance(reference, AudioError):
            errors["reference"], reference = reference, None
        is_binaural = reference and options.is_binaural
        if is_binaural and (ear_error := _check_two_ears(reference=reference, degraded=degraded)):
            errors[BINAURAL] = ear_error
        if reference and options.uses_reference and "reference" in errors:
            errors.setdefault(BINAURAL, errors["reference"])
            fields = fields | self._add_probes(reference, window, errors)
        fields = fields | self._add_errors(errors)
        if isinstance(degraded, AudioError):
            bounds = dict(zip(("window_start", "window_end"), window or (), strict=False))
            self._add_record(fields | bounds | {"coverage": 0.0})
        elif options.window:
            self._add_windows(reference, degraded, span, window, lags, errors, fields)
        else:
            end = _get_reference_end(reference, window) if span[1] == degraded.size else 0.0
            if window:
                fields |= _get_window_fields(span, degraded.sample_rate)
            self._add_row(reference, degraded, span, end, lags, errors, fields)

    def _add_errors(self, errors: dict[str, AudioError]) -> dict[str, int]:
        """Return the field of a record that has these `errors`."""
        if not errors:
            return {}
        self._errors.append(errors)
        return {"error_index": len(self._errors) - 1}

    def _add_windows(
        self,
        reference: Audio | None,
        degraded: Audio,
        span: tuple[int, int],
        segment: Span | None,
        lags: Mapping[int, Lag],
        errors: dict[str, AudioError],
        fields: dict[str, Any],
    ) -> None:
        """Add a row for each window of `span`, which is a manifest's `segment` or the whole file.

        The reference sets their number, so that cutting an output or padding it a little does not.
        """
        rate, hop = degraded.sample_rate, self._options.hop or self._options.window or 0.0
        lag, stop = get_final_lag(_select_smallest(lags, reference), reference), span[1]
        if reference and not segment:
            excess = max(lag, degraded.seconds - reference.seconds)
            stop = round((reference.seconds + math.trunc(excess / hop) * hop) * rate)
        *windows, (last_start, _) = _split_into_windows(span[0], stop, rate, self._options)
        last_end = _get_reference_end(reference, segment) if span[1] == degraded.size else 0.0
        missing_seconds = last_end + lag - degraded.seconds
        last_stop = stop if missing_seconds > MAX_UNCOVERED_SECONDS and stop > span[1] else span[1]
        for window in (*windows, (last_start, last_stop)):
            row_fields = fields | _get_window_fields(window, rate)
            if window[0] < degraded.size:
                end = last_end if window[0] == last_start else 0.0
                self._add_row(reference, degraded, window, end, lags, errors, row_fields)
            else:
                detail = f"the degraded file ends at {degraded.seconds:.2f} s, before this window"
                past_end = dict.fromkeys(ITEM_KINDS, AudioError(ErrorCode.PAST_END, detail))
                self._add_record(row_fields | self._add_errors(past_end) | {"coverage": 0.0})

    def _add_row(
        self,
        reference: Audio | None,
        degraded: Audio,
        span: tuple[int, int],
        end: float,
        lags: Mapping[int, Lag],
        errors: dict[str, AudioError],
        fields: dict[str, Any],
    ) -> None:
        """Add a record and its items for each channel of `span`, as `ShiftedPair.cut` has it."""
        records, needs_padding = list[dict[str, Any]](), False
        is_paired = reference is not None and self._options.uses_reference
        reference_channels = reference.channels if reference else 0
        for channel, lag in lags.items():
            output = degraded.cut(*span, channel)
            record = {"is_first": not records, "seconds": output.seconds}
            if len(lags) > 1 or degraded.channels > 1 or (is_paired and reference_channels > 1):
                record["channel"] = channel
            if reference:
                pair = ShiftedPair.cut(reference, degraded, span, channel, lag, end)
                x, y = pair.get_overlap()
                count = x.size if isinstance(lag, float) else pair.count_covered_samples()
                coverage = round(count / pair.reference.size, 7) if pair.reference.size else 1.0
                record["coverage"] = 0.0 if alignment.is_silent(output) else coverage
                record["reference_seconds"] = pair.reference.seconds
            if is_paired and "reference" not in errors:
                record["reference"] = self._add_item(x, y)
                record |= describe_lag(lag, *(index / degraded.sample_rate for index in span))
                record["reference_rate"] = x.sample_rate
                if record["coverage"] and is_incomplete(coverage, output.seconds):
                    record["reference_padded"] = self._add_item(*pair.pad_to_reference())
                    needs_padding = True
            if "degraded" in self._options.activity_roles:
                # A non-intrusive score is of the whole signal, whatever the reference covers.
                is_shared = (
                    "reference" in record and y.source is output.source and y.size == output.size
                )
                record["degraded"] = (
                    record["reference"] if is_shared else self._add_item(None, output)
                )
            records.append(record)
        if reference and self._options.is_binaural and BINAURAL not in errors:
            lag = _select_smallest(lags, reference)  # one lag keeps the delay between the ears
            ears = [ShiftedPair.cut(reference, degraded, span, ear, lag, end) for ear in (0, 1)]
            joins = {BINAURAL: ShiftedPair.get_overlap}
            if needs_padding:
                joins[BINAURAL + PADDED_SUFFIX] = ShiftedPair.pad_to_reference
            for kind, join in joins.items():
                fields = fields | {kind: self._add_item(*join(ears[0]), *join(ears[1]))}
        for record in records:
            self._add_record(record | fields)


def plan_recordings(
    recordings: Sequence[Recording],
    options: PreprocessingOptions,
    max_sample_count: int,
    may_spool: bool = True,
) -> Iterator[Plan]:
    """Yield plans for `recordings` in order. A plan ends once it holds `max_sample_count`.

    Unless `may_spool`, the recordings that need a temporary file are left out.
    """
    refs = (ref for recording in recordings for ref in (*recording.outputs, *recording.references))
    planner = _Planner(options, reader := AudioReader(refs, may_spool))
    batch, max_count = list[_OpenRecording](), 0
    for index, recording in enumerate(recordings, 1):
        if not batch:
            max_count = min(reader.decoded_sample_count + _BATCH_SAMPLES, max_sample_count)
        with contextlib.suppress(SpoolRequiredError):
            batch.append(planner.open_recording(recording))
        is_full = len(batch) == _BATCH_RECORDINGS or reader.decoded_sample_count >= max_count
        if is_full or index == len(recordings) or not (batch and batch[-1].get_plain_pair()):
            planner.add_recordings(batch)
            batch = []
            if planner.records and reader.decoded_sample_count >= max_sample_count:
                yield planner.take_plan()
    if planner.records:
        yield planner.take_plan()


def plan_arrays(
    indices: np.ndarray, signals: dict[Role, Any], options: PreprocessingOptions
) -> Plan | None:
    """Return the plan of the mono `signals`, made by column; None if one must be cut or searched.

    Its pairs have not been tested for a lag.
    """
    degraded = signals["degraded"]
    sizes, rates = get_sizes_and_rates(degraded)
    if not options.scores_whole_channels:
        return None
    records = np.array([tuple(DEFAULT_RECORD.values())], CHANNEL_RECORD_DTYPE).repeat(len(indices))
    records["recording_index"], records["seconds"] = indices, sizes / rates
    if options.has_references:
        is_equal = np.array_equal(get_sizes_and_rates(signals["reference"]), (sizes, rates))
        if options.align == "always" or not is_equal:
            return None
        records["reference_rate"], records["reference_seconds"] = rates, records["seconds"]
        is_batch = isinstance(degraded, Batch)
        records["coverage"] = degraded.samples[:, sizes[0] // 2] != 0 if is_batch else 0
        for index in np.flatnonzero(records["coverage"] == 0).tolist():
            records["coverage"][index] = not alignment.is_silent(degraded[index])
    for role in options.activity_roles:
        records[role] = np.arange(len(indices))
    return Plan(records, {role: signals[role] for role in {*options.activity_roles, "degraded"}})
