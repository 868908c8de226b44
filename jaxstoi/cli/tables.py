"""Tables for the terminal, in which no text is taken for markup."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table


def create_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def format_number(value: float | None, decimals: int) -> str:
    return "-" if pd.isna(value) else f"{value:.{decimals}f}"


def format_interval(low: float | None, high: float | None, decimals: int) -> str:
    return "-" if pd.isna(low) else f"{low:.{decimals}f} to {high:.{decimals}f}"


def create_grid(first: str, numeric: list[str]) -> Table:
    """Return an empty table with the text column `first`, and then the columns `numeric`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for name in numeric:
        table.add_column(name, justify="right", no_wrap=True)
    return table
