"""Reads named columns from a CSV file as a spreadsheet saves it, and says where a cell is wrong."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from itertools import islice
from pathlib import Path

import numpy as np

from flowsim_gym.errors import InputError

SEPARATORS = ",;\t"
HEADER_LINES = 50  # titles and export details may stand above the column names
# How a column's name may spell its unit, as in "x (m)", "heading [rad]" or "t_s".
UNITS = {
    "metres": {"m", "metres", "meters"},
    "seconds": {"s", "sec", "seconds"},
    "radians": {"rad", "radians"},
    "m/s": {"m/s", "mps"},
}
OTHER_UNITS = {"mm", "cm", "km", "ft", "ms", "us", "ns", "deg", "degrees", "kph", "kmh", "mph"}
NAME_AND_UNIT = re.compile(r"(\w+?)(?:\s*[(\[]\s*(.*?)\s*[)\]]|[ _](\w+))?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_text(path: Path, most_bytes: int) -> str:
    check_size(path, most_bytes)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8; a spreadsheet calls it 'CSV UTF-8'."
        ) from None


def check_size(path: Path, most_bytes: int) -> None:
    if (size := path.stat().st_size) > most_bytes:
        raise InputError(
            f"{path} has {size / 1e6:,.1f} MB, and the limit is {most_bytes / 1e6:,.0f} MB. "
            "Remove what is not read from it, or split the drive."
        )


class Table:
    """The cells of the columns that a reader knows. `units` gives each such column's unit, or None if it has none.

    A column that is not `required` counts as absent when all its cells are empty.
    """

    def __init__(self, path: Path, units: Mapping[str, str | None], required: Collection[str], most_bytes: int) -> None:
        self.path, self._units, self._required = path, units, required
        text = io.StringIO(read_text(path, most_bytes))
        header_line, self._separator, header = self._find_header(list(islice(text, HEADER_LINES)))
        places = self._places(header, header_line)
        self.ignored = [cell for place, cell in enumerate(header) if cell and place not in places.values()]
        self.lines: list[int] = []  # where each row begins in the file, from 1
        cells: dict[str, list[str]] = {name: [] for name in places}
        text.seek(0)
        for line, row in self._rows(islice(text, header_line, None), header_line, header, max(places.values()) + 1):
            self.lines.append(line)
            for name, place in places.items():
                cells[name].append(row[place].strip())
        self._cells = {name: column for name, column in cells.items() if name in required or any(column)}
        self._check_decimal_marks()

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self._cells

    def error(self, row: int, column: str, complaint: str) -> InputError:
        """Return the error for one cell. `complaint` continues a sentence that begins with the cell's value."""
        value = self._cells[column][row]
        shown = f"{value[:40]!r}" if value else "the empty cell"
        return InputError(f"{self.path}, line {self.lines[row]}, column {column}: {shown} {complaint}")

    def texts(self, column: str) -> list[str]:
        """Return a column's cells, normalised so that an accent is the same however it was typed."""
        return [unicodedata.normalize("NFC", cell) for cell in self._cells[column]]

    def numbers(self, column: str, may_be_empty: bool = False) -> np.ndarray:
        """Return a column as floats. An empty cell gives NaN, if it is allowed."""
        values = np.fromiter(map(_number, cells := self._cells[column]), float, len(self))
        for row in (row for row in np.flatnonzero(~np.isfinite(values)).tolist() if cells[row] or not may_be_empty):
            cure = "or delete the row" if column in self._required else "or leave the whole column out"
            cure = "or leave the cell empty" if may_be_empty else cure
            raise self.error(row, column, f"is not a number. Give {self._units[column]}, as in -12.5, {cure}.")
        return values

    def whole_numbers(self, column: str) -> list[int]:
        """Return a column as exact integers of any size, because frames may be numbered in nanoseconds."""
        values = {cell: _whole_number(cell) for cell in set(self._cells[column])}
        numbers = []
        for row, cell in enumerate(self._cells[column]):
            if (number := values[cell]) is None:
                raise self.error(row, column, "is not a whole number. Give one, as in 12, or delete the row.")
            numbers.append(number)
        return numbers

    def _find_header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """Return the number, the separator and the cells of the line that names the most known columns."""
        if not any(line.strip() for line in lines):
            raise InputError(f"{self.path} is empty. Export it again, with the columns {', '.join(self._required)}.")
        candidates = [
            (number, separator, _split(line, separator))
            for number, line in enumerate(lines, 1)
            for separator in SEPARATORS
        ]
        number, separator, header = max(candidates, key=lambda each: sum(map(bool, map(self._column_named, each[2]))))
        found = set(map(self._column_named, header))
        if lacking := [name for name in self._required if name not in found]:
            raise InputError(
                f"{self.path} lacks the column{'s' * (len(lacking) > 1)} {', '.join(lacking)}: its line {number} is "
                f"{lines[number - 1].strip()[:120]!r}. Begin the table with a row of the names "
                f"{', '.join(self._required)}, separated by commas, semicolons or tabs."
            )
        for above, line in enumerate(lines[: number - 1], 1):
            if sum(math.isfinite(_number(cell)) for cell in _split(line, separator)) >= len(self._required) - 2:
                raise InputError(
                    f"{self.path}, line {above}: this row of numbers stands above the columns' names in line {number}. "
                    "Move the names to the top, or delete the row."
                )
        return number, separator, header

    def _column_named(self, cell: str) -> str | None:
        """Return the known column that a cell of the header names, in any letter case and with any unit."""
        match = NAME_AND_UNIT.fullmatch(cell.casefold())
        if not match or match[1] not in self._units:
            return None
        return match[1] if match[3] is None or match[3] in OTHER_UNITS.union(*UNITS.values()) else None

    def _places(self, header: list[str], line: int) -> dict[str, int]:
        places: dict[str, int] = {}
        plain = {cell.casefold() for cell in header}
        for place, cell in enumerate(header):
            if not (name := self._column_named(cell)) or (cell.casefold() != name and name in plain):
                continue  # such as heading_deg beside heading
            if name in places:
                raise InputError(f"{self.path}, line {line}: two columns are named {name}. Rename or delete one.")
            given, unit = cell.casefold().removeprefix(name).strip(" _()[]"), self._units[name]
            if given and unit and given not in UNITS[unit]:
                raise InputError(
                    f"{self.path}, line {line}: the column {cell!r} must be in {unit}. Convert it, and name it {name}."
                )
            places[name] = place
        return places

    def _rows(self, lines: Iterator[str], line: int, header: list[str], needed: int) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that are not blank, from the lines after `line`, each with the line on which it begins."""
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        before, width = line, len(header)
        try:
            for row in reader:
                if any(map(str.strip, row)):
                    if len(row) < needed or any(map(str.strip, row[width:])):
                        raise InputError(
                            f"{self.path}, line {line + 1}: it has {len(row)} cell{'s' * (len(row) > 1)}, and the "
                            f"header has {width}: {self._separator.join(row)[:120]!r}. Give one cell for each column, "
                            f"with quotes around any that holds {self._separator!r}, or delete the line."
                        )
                    yield line + 1, row
                line = before + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line + 1}: it is not valid CSV ({error}). Check that its quotes come in pairs."
            ) from None

    def _check_decimal_marks(self) -> None:
        """Refuse numbers in which a comma could be either a decimal mark or a separator of thousands."""
        columns = {name: column for name, column in self._cells.items() if self._units[name] or name == "frame"}

        def cells_with(mark: str) -> Iterator[tuple[int, str, str]]:
            for name, column in columns.items():
                for row, cell in enumerate(column):
                    if mark in cell and math.isfinite(_number(cell)):
                        yield row, name, cell

        if not (comma := next(cells_with(","), None)):
            return
        cure = "Save all numbers with one decimal mark, and with no separator between thousands."
        if point := next(cells_with("."), None):
            raise self.error(
                *comma[:2], f"has a comma, but {point[2]!r} in line {self.lines[point[0]]} has a point. {cure}"
            )
        if self._separator != ";" and all(THOUSANDS.fullmatch(cell) for *_, cell in cells_with(",")):
            raise self.error(*comma[:2], f"may have a decimal comma or a comma between thousands. {cure}")


def _split(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()]  # or the reader would raise an error for a file that is one long line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _plain(cell: str) -> str:
    return cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")


def _number(cell: str) -> float:
    """Return the number in a cell, or NaN if it has none."""
    try:
        return float(_plain(cell))
    except ValueError:
        return math.nan


def _whole_number(cell: str) -> int | None:
    try:
        value = Decimal(_plain(cell))
        return int(value) if value.adjusted() < 30 and value == value.to_integral_value() else None
    except (InvalidOperation, ValueError, OverflowError):
        return None
