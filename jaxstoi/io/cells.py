"""Parsing and normalizing the text that users type, and escaping it for a terminal."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MAX_MESSAGE_LENGTH = 300  # in characters, of one part of an error message
_DECIMAL = re.compile(r"\+?(-?)(\d*)(?:[.,](\d+))?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+")


def normalize_cell_text(cell: object) -> str:
    """Return `cell` as stripped, case-folded text, or "" if it is missing."""
    text = "" if cell is None else unicodedata.normalize("NFC", str(cell).strip().casefold())
    return "" if not isinstance(cell, str) and text in ("nan", "<na>", "nat") else text


def normalize_label(cell: object) -> str:
    """Return the group key of `cell`: one for 2.5, 2,5 and 2.50, but two for 007 and 7."""
    text = " ".join(normalize_cell_text(cell).replace("\N{MINUS SIGN}", "-").split())
    match = _DECIMAL.fullmatch(text)
    if not (match and (match[2] or match[3])):
        return text
    sign, integer, fraction = match.groups("")
    if not (_THOUSANDS.fullmatch(text) and fraction == "000"):  # `1,000` may not be 1
        fraction = fraction.rstrip("0")
    number = f"{integer or 0}.{fraction}".removesuffix(".")
    return number if number == "0" else sign + number


def find_ambiguous_commas(cells: Iterable[object]) -> dict[int, str]:
    """Return the `cells` such as "1,000" by index, unless another shows that commas are decimal."""
    texts = {
        index: cell.strip(" %")
        for index, cell in enumerate(cells)
        if isinstance(cell, str) and "," in cell
    }
    ambiguous = {index: text for index, text in texts.items() if _THOUSANDS.fullmatch(text)}
    others = (texts[index] for index in texts.keys() - ambiguous.keys())
    return {} if any(map(_DECIMAL_COMMA.fullmatch, others)) else ambiguous


def parse_number(cell: object) -> float:
    """Return the number in `cell`, which may have a decimal comma, or NaN if it has none."""
    text = normalize_cell_text(cell).replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(text.replace("_", " "))
    except ValueError:
        return math.nan


def parse_names(names: str | Iterable[str]) -> list[str]:
    """Return the distinct `names`, from an iterable or from comma-separated text."""
    parts = names.split(",") if isinstance(names, str) else names
    return list(dict.fromkeys(filter(None, (name.strip() for name in parts))))


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun` as text, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def shorten_text(text: str, max_length: int = _MAX_MESSAGE_LENGTH) -> str:
    """Return `text` with "..." for its middle, if it has more than `max_length` characters."""
    if len(text) <= max_length:
        return text
    part_length = (max_length - len("...")) // 2
    return f"{text[:part_length]}...{text[-part_length:]}"


def escape_unprintable(text: object) -> str:
    """Escape the control characters in `text`, so that a file name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
