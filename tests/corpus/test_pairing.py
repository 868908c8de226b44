"""Finding each output's reference by name."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxstoi.corpus.matching import match_paths
from jaxstoi.io.addresses import find_common_directory
from tests.support.commands import parse_table, run_command
from tests.support.oracles import assert_close, compute_expected_score

IDS = ["p232_001", "p232_002", "p257_001"]


def match_references(outputs, references, pattern=None):
    result = match_paths(outputs, references, pattern and re.compile(pattern))
    return [list(matches) for matches in result.matches], result.rule


@pytest.mark.parametrize(
    ("output", "reference", "rule"),
    [
        ("{}.wav", "{}.flac", ""),
        ("{}_enhanced.wav", "{}.wav", "name, without _enhanced"),
        ("enh-{}.v2.wav", "{}.wav", "name, without enh- and .v2"),
        ("{}_noisy.wav", "clean_{}.wav", "name, without _noisy and clean_"),
        ("{}.wav", "test/{}.wav", "name"),
    ],
)
def test_common_affixes(output, reference, rule):
    outputs, references = [*map(output.format, IDS)], [*map(reference.format, IDS[::-1])]
    assert match_references(outputs, references) == ([[2], [1], [0]], rule)
    assert match_references(outputs[:1], references)[0] == [[2]]


def test_dns_file_numbers():
    noisy = [f"clnsp{n}_bus_56903_0_snr{n}_tl-2{n}_fileid_{n}.wav" for n in (1, 12, 7)]
    assert match_references(noisy, [f"clean_fileid_{n}.wav" for n in (12, 1)]) == (
        [[1], [0], []],
        "fileid_N",
    )


def test_directories_disambiguate_equal_names():
    assert match_references(["b/1_x.wav", "a/1_x.wav"], ["a/1.wav", "b/1.wav"])[0] == [[1], [0]]


@pytest.mark.parametrize(
    ("outputs", "references"),
    [
        (["a_noisy.wav", "a_ours.wav", "b_noisy.wav", "b_ours.wav"], ["a.wav", "b.wav"]),
        (["spk2_a.wav", "spk2_b.wav"], ["spk1_a.wav", "spk1_b.wav"]),
        (["a_x_ours.wav", "b_x_ours.wav"], ["a.wav", "a_x.wav", "b.wav", "b_x.wav"]),
        (["a_ours.wav"], ["dev/a.wav", "test/a.wav"]),
        (["a1.wav", "b1.wav"], ["a.wav", "b.wav"]),
        (["p1_002.wav"], ["p1_001.wav", "p1_003.wav"]),
    ],
)
def test_ambiguous_names_get_no_unique_match(outputs, references):
    assert not [
        matches for matches in match_references(outputs, references)[0] if len(matches) == 1
    ]


def test_extra_output_does_not_match_another_outputs_reference():
    assert match_references(["a.wav", "b.wav", "a_2.wav"], ["a.wav", "b.wav"]) == (
        [[0], [1], []],
        "",
    )


@pytest.mark.parametrize("suffix", ["", "_enhanced"])
@pytest.mark.parametrize("talker_count", [2, 3])
@pytest.mark.parametrize("first_index", [0, 1])
def test_subset_of_references_matches_only_the_same_talker(suffix, talker_count, first_index):
    """With `first_index` = 1, one of the references has no output."""
    outputs = [f"spk{n // 2}/{n % 2}{suffix}.wav" for n in range(first_index, 2 * talker_count)]
    matches, _ = match_references(outputs, ["spk0/0.wav", "spk0/1.wav"])
    assert matches == [[0], [1]][first_index:] + [[]] * (2 * talker_count - 2)


def test_fallback_rule_skips_references_with_an_exact_match():
    outputs = ["a.wav", "a_out.wav", "b_out.wav", "c_out.wav"]
    assert match_references(outputs, ["a.wav", "b.wav", "c.wav"])[0] == [[0], [], [1], [2]]


def test_pairing_by_pattern():
    outputs = ["snr5/mix_a1_bus.wav", "mix_b2_cafe.wav", "other.wav"]
    assert match_references(outputs, ["b2.wav", "a1.wav"], r"mix_(\w\d)")[0] == [[1], [0], []]


@given(st.sets(st.from_regex(r"[a-c]{1,2}_\d{1,2}", fullmatch=True), min_size=1), st.data())
def test_a_suffix_never_pairs_the_wrong_files(names, data):
    names = sorted(names)
    selected_names = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    matches, _ = match_references(
        [f"{name}_out.wav" for name in selected_names], [f"{name}.wav" for name in names]
    )
    assert matches == [[names.index(name)] for name in selected_names]


def test_the_summary_names_the_rule(write_audio, pairs):
    signals = [
        (write_audio(f"x/u{n}.wav", x), write_audio(f"y/u{n}_enhanced.flac", y))
        for n, (x, y) in enumerate(zip(*pairs, strict=True))
    ]
    for flags, rule in {(): "without _enhanced", ("--pair-by", r"u\d"): r"pattern u\d"}.items():
        result = run_command("score", "y", "-r", "x", "-m", "stoi", *flags)
        assert_close(
            parse_table(result)["stoi"], [compute_expected_score("stoi", *pair) for pair in signals]
        )
        assert rule in result.stderr


@given(st.lists(st.text("ab/-", max_size=6), max_size=4))
def test_common_directory_is_the_longest_directory_prefix(paths):
    directories = [
        path[: n + 1] for path in paths for n, character in enumerate(path) if character == "/"
    ]
    common_directories = [
        directory for directory in directories if all(path.startswith(directory) for path in paths)
    ]
    assert find_common_directory(paths) == max(common_directories, key=len, default="")
