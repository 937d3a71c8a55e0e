"""A tally of the rows and records that were not used, so that none is lost without a word."""

from collections import Counter, defaultdict

_PLACES_NAMED = 5


class Skipped:
    """For each reason, how many were skipped, and where the first few are."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._places = defaultdict[str, list[str]](list)

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _PLACES_NAMED:
            self._places[reason].append(place)

    def __bool__(self) -> bool:
        return bool(self.counts)

    def __str__(self) -> str:
        """Like ``placeholders: 2 (row 3, row 8); comment lines: 1 (row 5)``."""
        return "; ".join(
            f"{reason}: {count:,} ({', '.join(self._places[reason])}{', ...' if count > _PLACES_NAMED else ''})"
            for reason, count in self.counts.items()
        )
