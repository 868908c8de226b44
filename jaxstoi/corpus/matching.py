"""The rules by which a name, such as an output's relative path, matches one of a list of names."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxstoi.io.addresses import remove_extension

_SEPARATORS = "_-. "
_FILE_ID = re.compile(r"fileid_(\d+)")  # as in the DNS challenges
_SAMPLE_SIZE = 200  # pairs, on which the rules are compared

_Key = Callable[[str], str | None]


class Matching(NamedTuple):
    matches: list[Sequence[int]]  # for each output, indices of references; only one makes a pair
    rule: str  # completes "paired by ..."; "" for the relative path


class _Rule(NamedTuple):
    get_output_key: _Key
    get_reference_key: _Key
    description: str
    with_directory: "_Rule | None" = None  # for a rule that ignores the directory


def _get_name(path: str) -> str:
    return remove_extension(path).rpartition("/")[2]


def _make_pattern_key(pattern: re.Pattern[str], fallback: _Key = lambda path: None) -> _Key:
    def get_key(path: str) -> str | None:
        match = pattern.search(path)
        return "/".join(match.groups("") or [match[0]]) if match else fallback(path)

    return get_key


def _make_affix_key(prefix: str, suffix: str, keeps_directory: bool) -> _Key:
    def get_key(path: str) -> str | None:
        directory, _, name = remove_extension(path).rpartition("/")
        core = name[len(prefix) : len(name) - len(suffix)]
        if not core or name != prefix + core + suffix:
            return None
        return f"{directory}/{core}" if keeps_directory else core

    return get_key


def _find_common_affixes(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each (prefix, suffix), of whole words, that most of the names in `paths` have."""
    prefixes, suffixes = collections.Counter[str](), collections.Counter[str]()
    for name in map(_get_name, paths):
        separators = [index for index, letter in enumerate(name) if letter in _SEPARATORS]
        prefixes.update(name[: index + 1] for index in separators)
        suffixes.update(name[index:] for index in separators)
    common = (
        ["", *sorted((affix for affix in counts if 2 * counts[affix] > len(paths)), key=len)]
        for counts in (prefixes, suffixes)
    )
    return list(itertools.product(*common))


def _list_fallback_rules(outputs: Sequence[str], references: Sequence[str]) -> Iterator[_Rule]:
    yield _Rule(_make_pattern_key(_FILE_ID), _make_pattern_key(_FILE_ID), "fileid_N")
    make_key = functools.cache(_make_affix_key)  # so that rules share an index of the references
    for left, right in itertools.product(*map(_find_common_affixes, (outputs, references))):
        affixes = list(filter(None, (*left, *right)))
        # Numbers that differ on the two sides, as in spk1_ and spk2_, are part of the identity.
        if not (any(left) and any(right) and re.search(r"\d", "".join(affixes))):
            description = f"name, without {' and '.join(affixes)}" if affixes else "name"
            yield (rule := _Rule(make_key(*left, True), make_key(*right, True), description))
            yield _Rule(make_key(*left, False), make_key(*right, False), description, rule)


def match_paths(
    outputs: Sequence[str], references: Sequence[str], pattern: re.Pattern[str] | None = None
) -> Matching:
    """Match by `pattern` if there is one, and otherwise by relative path, whatever the extension.

    If that leaves most outputs and references unmatched, one looser rule is applied to those: DNS's
    file number, or the name without a common prefix or suffix. It must pair most of them, and have
    no rival. The directory is ignored only if no output is in the directory of its reference.
    """
    available = dict(enumerate(references))

    @functools.cache
    def build_index(get_key: _Key) -> dict[str | None, list[int]]:
        index = collections.defaultdict(list)
        for reference_index, path in available.items():
            index[get_key(path)].append(reference_index)
        index.pop(None, None)
        return index

    def apply_rule(rule: _Rule, paths: Sequence[str]) -> list[Sequence[int]]:
        index = build_index(rule.get_reference_key)
        return [index.get(rule.get_output_key(path), ()) for path in paths]

    if pattern is not None:
        keys = _make_pattern_key(pattern), _make_pattern_key(pattern, _get_name)
        return Matching(apply_rule(_Rule(*keys, ""), outputs), f"the pattern {pattern.pattern}")
    exact = apply_rule(_Rule(remove_extension, remove_extension, ""), outputs)
    unmatched = [path for path, matches in zip(outputs, exact, strict=True) if not matches]
    for index in itertools.chain.from_iterable(exact):
        available.pop(index, None)
    if 2 * len(unmatched) <= len(outputs) or not available:
        return Matching(exact, "")

    pair_count = min(len(unmatched), len(available))
    step = -(-pair_count // _SAMPLE_SIZE)
    output_sample = unmatched[:: -(-len(unmatched) // _SAMPLE_SIZE)]
    reference_sample = list(available.values())[:: -(-len(available) // _SAMPLE_SIZE)]
    rules = list(_list_fallback_rules(output_sample, reference_sample))
    trials = [apply_rule(rule, unmatched[::step]) for rule in rules]
    counts = [sum(len(matches) == 1 for matches in trial) for trial in trials]
    best = counts.index(max(counts))
    has_competing_match = any(
        c == counts[best] and t != trials[best] for c, t in zip(counts, trials, strict=True)
    )
    if has_competing_match or 2 * counts[best] <= pair_count / step:
        return Matching(exact, "")
    rule = rules[best]
    if rule.with_directory and (any(exact) or any(apply_rule(rule.with_directory, unmatched))):
        rule = rule.with_directory
    loose = apply_rule(rule, unmatched)
    remaining = iter(loose)
    matches = [matches or next(remaining) for matches in exact]
    return Matching(matches, rule.description if any(loose) else "")


def match_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the index in `known` of each of `names`, which have no extensions, or None."""
    matching = match_paths([f"{name}." for name in names], [f"{name}." for name in known])
    return [matches[0] if len(matches) == 1 else None for matches in matching.matches]
