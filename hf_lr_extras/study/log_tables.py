"""Tables of logs as trackers export them.

Three layouts are read: a column for each quantity, with or without a ``run`` column; columns named ``RUN - QUANTITY``
(a chart of Weights & Biases); and a row for each value, under ``key`` and ``value`` (MLflow).
"""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from hf_lr_extras.settings import InputError
from hf_lr_extras.study.run_log import TOKENS, RunLog, Series

MOST_BYTES = 200_000_000
_MOST_TITLE_LINES = 20
# In order of preference: beside a global_step, the step of Weights & Biases only counts the calls that logged.
_STEP_NAMES = ("global_step", "step", "steps", "iteration", "iter")
_RUN_NAMES = ("run", "run_name", "run_id")
_KEY_NAMES = ("key", "tag", "metric")
_GAPS = ("", "na", "n/a", "#n/a", "null", "none")
_ALIASES = {"lr": "learning_rate", "val_loss": "eval_loss", "valid_loss": "eval_loss", "validation_loss": "eval_loss"}
_ALIASES |= {"train_loss": "loss", "training_loss": "loss"}


class _Header(NamedTuple):
    line: int
    delimiter: str
    titles: list[str]

    def column(self, names: Collection[str]) -> int | None:
        """The index of the column with the first of these names that there is."""
        present = [_standard_name(title) for title in self.titles]
        return next((present.index(name) for name in names if name in present), None)


@lru_cache(maxsize=4096)
def _standard_name(title: str) -> str:
    """The Trainer's name for a tracker's: ``train/learning_rate`` and ``Learning Rate`` are ``learning_rate``."""
    return re.sub(r"[\s/]+", "_", re.sub("^(train|trainer)/", "", title.strip().lower())).lstrip("_")


def read_log_table(name: str, path: Path, other_metrics: Collection[str] = ()) -> list[RunLog]:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"it is larger than the limit of {MOST_BYTES // 10**6} MB; export fewer rows or columns")
    wanted = {_standard_name(metric): metric for metric in other_metrics}
    # Bytes that are not UTF-8 can only be in names and notes, and no number depends on those.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            logged, has_blanks = _read_values(file, _find_header(file), wanted.keys())
        except csv.Error as error:
            raise InputError(str(error)) from None
    runs = []
    for run, quantities in logged.items():
        if not has_blanks and any(map(_has_nan_between_numbers, quantities.values())):
            # This table writes its gaps as NaN, so NaN is no sign of divergence here.
            quantities = {key: {s: v for s, v in each.items() if not math.isnan(v)} for key, each in quantities.items()}
        series = {key: Series.of(values) for key, values in quantities.items() if values}
        series |= {metric: series[key] for key, metric in wanted.items() if key in series}
        for alias, quantity in _ALIASES.items():
            if alias in series:
                series.setdefault(quantity, series[alias])
        runs.append(RunLog(f"{name}: {run}" if len(logged) > 1 else name, series))
    return runs


def _find_header(file: IO[str]) -> _Header:
    """The first line that names a column of steps beside another column."""
    for line, text in enumerate(islice(file, _MOST_TITLE_LINES), 1):
        for delimiter in ",;\t":
            header = _Header(line, delimiter, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), []))
            if len(header.titles) > 1 and header.column(_STEP_NAMES) is not None:
                return header
    raise InputError("it has no column named step. Save it as UTF-8, with commas, semicolons or tabs between columns")


def _read_values(
    file: IO[str], header: _Header, wanted: Collection[str]
) -> tuple[dict[str, dict[str, dict[int, float]]], bool]:
    """The values by run, quantity and step, and whether any cell was blank. Of a repeated step, the last row counts."""
    logged: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    has_blanks = False
    rows = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for run, quantity, step, text in _cells(rows, header, wanted):
            if text.strip().lower() in _GAPS:
                has_blanks = True
                continue
            value, values = _number(text, quantity, header.delimiter), logged[run][quantity]
            if step in values and quantity in ("learning_rate", "lr") and not math.isclose(values[step], value):
                raise InputError(f"step {step} has a second, different rate; name each row's run in a column 'run'")
            values[step] = value
    except InputError as error:
        raise InputError(f"line {header.line + rows.line_num}: {error}") from None
    return logged, has_blanks


def _cells(rows: Iterator[list[str]], header: _Header, wanted: Collection[str]) -> Iterator[tuple[str, str, int, str]]:
    """The run, quantity, step and text of each cell that is read."""

    def is_read(quantity: str) -> bool:
        known = quantity in ("loss", "learning_rate", "grad_norm", TOKENS, *_ALIASES, *wanted)
        return known or quantity.startswith("eval_")

    step_column, run_column = header.column(_STEP_NAMES), header.column(_RUN_NAMES)
    key_column, value_column = header.column(_KEY_NAMES), header.column(["value"])
    assert step_column is not None
    columns = {}
    for index, title in enumerate(header.titles):
        run, _, quantity = title.rpartition(" - ")
        if is_read(_standard_name(quantity)) and not quantity.endswith(("__MIN", "__MAX")):
            if (run, _standard_name(quantity)) in columns:
                raise InputError(f"there are two columns for {title.strip()}")
            columns[run, _standard_name(quantity)] = index

    for row in rows:
        if any(row[len(header.titles) :]):
            raise InputError(f"it has {len(row)} cells, but the header has {len(header.titles)}")
        row += [""] * (len(header.titles) - len(row))
        if not row[step_column].strip() or row == header.titles:
            continue
        step, row_run = _step(row[step_column]), "" if run_column is None else row[run_column].strip()
        if key_column is None or value_column is None:
            for (run, quantity), index in columns.items():
                yield run or row_run, quantity, step, row[index]
        elif is_read(quantity := _standard_name(row[key_column])):
            yield row_run, quantity, step, row[value_column]


def _step(text: str) -> int:
    """``1,000`` is a thousand. ``1.000`` is refused, since it is a thousand in some countries and 1 in others."""
    if text.isdecimal() and len(text) <= 12:
        return int(text)
    if re.fullmatch(r"\d{1,3}([,\s]\d{3}){1,3}", text := text.strip()):
        return int(re.sub(r"\D", "", text))
    if not re.fullmatch(r"\d{1,12}(\.0{1,2})?|\d(\.\d+)?[eE]\+?0?\d", text) or not float(text).is_integer():
        raise InputError(f"the step is {text[:40]!r}; write a whole number, with no point between thousands")
    return int(float(text))


def _number(text: str, quantity: str, delimiter: str) -> float:
    try:
        return float(text if delimiter == "," else text.replace(",", "."))
    except ValueError:
        raise InputError(f"{quantity} is {text[:40]!r}, which is not a number; leave a gap blank") from None


def _has_nan_between_numbers(values: dict[int, float]) -> bool:
    last_number = max((step for step, value in values.items() if not math.isnan(value)), default=0)
    return any(math.isnan(value) and step < last_number for step, value in values.items())
