"""The result of a numerics comparison, as a table, JSON and a figure."""

import dataclasses
import json
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxstoi.io.figures import create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PATHS = ("literal, PyTorch", "literal, XLA", "tuned, XLA")
PRECISIONS = {
    "float64": "float64",
    "float32": "float32",
    "tf32": "float32 with TF32 products",
    "bfloat16": "float32 with bfloat16 products",
}
_MIN_PLOTTED_ERROR = 1e-17  # where a logarithmic axis shows an error of 0


@dataclasses.dataclass(frozen=True)
class NumericsReport:
    """Errors against float64, with the inputs, versions and hardware of the run."""

    errors: pd.DataFrame  # with the columns stage, path, precision, error and unit
    recordings: list[str]
    available: int  # the count of recordings from which `recordings` were selected
    gradient_truth_error: float  # relative: PyTorch's float64 gradients against NumPy's differences
    versions: dict[str, str]
    hardware: dict[str, str]

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return for each precision the errors, with a row per stage and a column per path."""
        groups = dict(iter(self.errors.groupby("precision")))
        return {
            precision: groups[precision]
            .pivot(index="stage", columns="path", values="error")
            .reindex(index=self.errors["stage"].unique(), columns=list(PATHS))
            for precision in PRECISIONS
            if precision in groups
        }

    def to_json(self) -> str:
        """Return all fields as JSON, with null for an error that is not finite."""
        errors = self.errors.replace([np.nan, np.inf], None).to_dict("records")
        return json.dumps(vars(self) | {"errors": errors}, indent=2)

    def figure(self) -> "Figure":
        """Return a plot of the errors, with a panel for each precision."""
        tables = self.tables()
        figure = create_figure(2 + 3 * len(tables), 5.2)
        panels = figure.subplots(1, len(tables), sharex=True, sharey=True, squeeze=False)[0]
        for panel, (precision, table) in zip(panels, tables.items(), strict=True):
            mismatch_count, table = table.loc["kept frames"].max(), table.drop("kept frames")
            positions = np.arange(len(table))
            for offset, marker, path in zip((-0.2, 0, 0.2), "os^", PATHS, strict=True):
                panel.semilogx(
                    table[path].clip(lower=_MIN_PLOTTED_ERROR),
                    positions + offset,
                    marker,
                    label=path,
                )
            panel.set_title(
                f"{PRECISIONS[precision]}\nframes kept differently: {mismatch_count:.0f}", size=10
            )
            panel.set_yticks(positions, table.index)
            panel.grid(alpha=0.3)
        panels[0].invert_yaxis()
        panels[0].legend(loc="upper right")
        figure.supxlabel("Error against float64: absolute for scores, relative for arrays", size=10)
        figure.suptitle(
            f"XLA (jax {self.versions['jax']}) on {self.hardware['xla']}; "
            f"PyTorch {self.versions['torch']} on {self.hardware['pytorch']}",
            size=10,
        )
        return figure
