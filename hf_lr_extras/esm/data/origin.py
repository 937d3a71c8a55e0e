"""Where records come from: for errors that name the place, and for the count of what is left out."""

from collections import Counter
from dataclasses import dataclass, field

from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

Entry = tuple[str, str, int | None]
"""A record as it was written: its id, its text and, in a table, its row."""


@dataclass
class Origin:
    name: str
    one_each: bool = False
    """Every record must give exactly one protein."""
    skipped: Counter[str] = field(default_factory=Counter)

    def error(self, record: str, row: int | None, cause: str) -> InputError:
        place = self.name if row is None else f"{self.name}, row {row}"
        return InputError(f"{place}, record {record[:80]!r}: {cause}")

    def skip_record(self, record: str, row: int | None, kind: str) -> None:
        if self.one_each:
            raise self.error(record, row, f"every record must be one protein here, so {kind} cannot be skipped")
        self.skipped[kind] += 1

    def summary(self) -> str:
        return ", ".join(f"{kind}: {count:,}" for kind, count in self.skipped.items() if count)

    def log_skipped(self) -> None:
        if summary := self.summary():
            logger.info("%s: skipped %s.", self.name, summary)
