"""What `inspect` draws when it has a reference."""

import numpy as np

import jaxstoi
from tests.support.oracles import assert_close


def test_estoi_map_of_a_perfect_recording_is_one(pair):
    figure = jaxstoi.inspect(pair[0], reference=pair[0], sample_rate=16000)
    (panel,) = (panel for panel in figure.axes if panel.get_title() == "estoi = 1.000")
    cells = panel.images[0].get_array().compressed()
    assert cells.size > 1000
    assert_close(cells, np.ones(cells.size), 1e-4)


def test_worst_span_is_where_stoi_is_lowest(pairs):
    """Other clean speech replaces 3.5 to 4.5 s. The predictor sees only the noise before 2 s."""
    reference = pairs[0][:2].ravel()
    degraded = reference.copy()
    degraded[56000:72000] = pairs[0][2, 8000:24000]
    degraded[:32000] = pairs[1][0, :32000]
    figure = jaxstoi.inspect(degraded, reference=reference, sample_rate=16000)
    (panel,) = (panel for panel in figure.axes if "worst stretch by stoi" in panel.get_title())
    (mark,) = panel.patches
    assert_close([mark.get_x(), mark.get_x() + mark.get_width()], [3.5, 4.5], 0.2)
