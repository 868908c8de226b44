"""Labels and splits of a listening test's manifest."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxstoi.corpus.loading import load_recordings
from jaxstoi.evaluation.labels import read_labels
from jaxstoi.training.splits import find_default_split_column, split_rows
from tests.support.oracles import assert_close


@pytest.fixture(scope="module")
def load_manifest(tmp_path_factory):
    path = tmp_path_factory.mktemp("manifests") / "m.csv"

    def load_manifest(text):
        path.write_text(text, encoding="utf-8")
        return load_recordings(path)

    return load_manifest


@pytest.mark.parametrize(
    ("text", "score_max"),
    [
        ("degraded,score\na,0.4\nb,1\n", None),
        ("\ufeffResults\r\nDegraded ;Score \r\na;0,4\r\n;\r\nb;1,0\r\n", None),
        ("degraded,score\na,40\nb,100 %\n", 100),
        ("degraded,score,n_correct,n_trials\na,4,0,1\nb,10,0,1\n", 10),
        ("degraded\tn_correct\tn_trials\na\t2\t5\nb\t5\t5\n", None),
    ],
)
def test_label_scales(load_manifest, text, score_max):
    assert_close(read_labels(load_manifest(text).columns, score_max).shares, [0.4, 1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "degraded,score\na,0.4\nb,85\n",
            r"row 2 \(.*b\): score is 85, outside 0 to 1 .*`score_max`",
        ),
        ("degraded,score\na,\nb,NA\nc,-1\n", "3 rows.*''.*'NA'.*-1"),
        ("degraded,score\na,1%\n", "`score_max=100`"),
        ("degraded,n_correct,n_trials\na,6,5\nb,0,0\n", "row 1.*6 of 5.*row 2.*0 of 0"),
        ("degraded,score,n_trials\na,1,5\nb,1,\n", "row 2.*n_trials is ''"),
        ("degraded;n_correct;n_trials\na;1,000;2000\n", "decimals or thousands"),
        ("degraded;score;n_trials\na;0,5;1.000\n", "without a point or comma"),
        ("degraded,correctness\na,1\n", "needs a column `score`"),
    ],
)
def test_invalid_or_ambiguous_labels_raise(load_manifest, text, cause):
    with pytest.raises(ValueError, match=cause):
        read_labels(load_manifest(text).columns, None)


@given(
    talkers=st.lists(st.integers(0, 30), min_size=40, max_size=80).filter(
        lambda t: len(set(t)) > 9
    ),
    seed=st.integers(1, 99),
)
def test_groups_are_not_split_and_the_test_set_is_independent_of_seed_and_order(
    load_manifest, talkers, seed
):
    rows = "".join(f"y{n},x{n // 2},{'Tt'[n % 2]}{talker}\n" for n, talker in enumerate(talkers))
    listing = load_manifest(f"degraded,reference,talker\n{rows}")
    reversed_listing = load_manifest("\n".join(["degraded,reference,talker", *rows.split()[::-1]]))
    for by, groups in [("talker", talkers), (None, np.arange(len(talkers)) // 2)]:
        splits = split_rows(listing, by, seed)
        assert set(splits) == {"train", "validation", "test"}
        assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
        assert ((splits == "test") == (split_rows(reversed_listing, by, 0)[::-1] == "test")).all()


def test_a_split_column_is_followed(load_manifest):
    rows = "".join(f"y{n},{'Test' if n < 5 else 'train'}\n" for n in range(25))
    splits = split_rows(load_manifest(f"degraded,split\n{rows}"), None, 0)
    assert (splits[:5] == "test").all()
    assert sorted(splits[5:]) == ["train"] * 17 + ["validation"] * 3
    with pytest.raises(ValueError, match=r"row 26 .*'tset'"):
        split_rows(load_manifest(f"degraded,split\n{rows}z,tset\n"), None, 0)
    with pytest.raises(ValueError, match="too few different values of talker"):
        split_rows(load_manifest("degraded,talker\na,1\nb,1\nc,1\n"), "talker", 0)


def test_default_grouping_is_by_listener_or_else_by_talker(load_manifest):
    spellings = ["{}", "{}.0", " {}\N{NO-BREAK SPACE}"]
    rows = "".join(f"y{n},{spellings[n % 3].format(n % 5)},t{n % 4}\n" for n in range(60))
    listing = load_manifest(f"degraded,Listener_ID,talker\n{rows}")
    assert [
        find_default_split_column(listing, covariates) for covariates in ([], ["listener_id"])
    ] == [
        "listener_id",
        "talker",
    ]
    test_indices = np.flatnonzero(split_rows(listing, "listener_id", 0) == "test")
    assert (len(test_indices), len(set(test_indices % 5))) == (12, 1)
