"""Where records come from: for errors that name the place, and for the log of what is skipped."""

from dataclasses import dataclass, field

from hf_lr_extras.esm.data.skipped import Skipped
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

Entry = tuple[str, str, int | None]
"""A record as it was written: its id, its text and, in a table, its row."""


@dataclass
class Origin:
    name: str
    one_each: bool = False
    """Every record must give exactly one protein."""
    quiet: bool = False
    """Log nothing, because an earlier pass over the same file has."""
    skipped: Skipped = field(default_factory=Skipped)

    def error(self, record: str, row: int | None, cause: str) -> InputError:
        place = self.name if row is None else f"{self.name}, row {row}"
        return InputError(f"{place}, record {record[:80]!r}: {cause}")

    def skip_line(self, record: str, row: int | None, kind: str) -> None:
        """Count text that is not a record of its own, such as a comment."""
        self.skipped.add(kind, f"record {record[:40]!r}" if row is None else f"row {row}")

    def skip_record(self, record: str, row: int | None, kind: str) -> None:
        if self.one_each:
            raise self.error(record, row, f"every record must be one protein here, so {kind} cannot be skipped")
        self.skip_line(record, row, kind)

    def log(self, message: str) -> None:
        if not self.quiet:
            logger.info("%s: %s.", self.name, message)
