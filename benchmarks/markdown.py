"""Markdown tables, printed row by row."""


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(label_columns: list[str], numeric_columns: list[str]) -> None:
    """Start a table in which `numeric_columns` are right-aligned."""
    print_row(*label_columns, *numeric_columns)
    print(f"|{'---|' * len(label_columns)}{'--:|' * len(numeric_columns)}")
