"""Predicts a job's next program from the programs before it."""

_LONG_HISTORY = 16
_SHORT_HISTORY = 2
_MAX_RULES = 4096


class NextProgramPredictor:
    """An n-gram model. `expected` depends only on past programs, so all hosts predict alike.

    A short history learns a loop in a few steps. A long one tells apart the places at which a loop
    repeats itself, as when it reduces several scalars in a row.
    """

    def __init__(self) -> None:
        self.expected: str | None = None
        self._recent: tuple[str, ...] = ("",) * _LONG_HISTORY
        self._after_long: dict[tuple[str, ...], str] = {}
        self._after_short: dict[tuple[str, ...], str] = {}

    def advance(self, program: str) -> None:
        """Notes the program that all hosts run now."""
        recent, long, short = self._recent, self._after_long, self._after_short
        if program != self.expected:
            if len(long) >= _MAX_RULES:
                long.clear()
                short.clear()
            long[recent] = short[recent[-_SHORT_HISTORY:]] = program
        recent = self._recent = (*recent[1:], program)
        self.expected = long.get(recent) or short.get(recent[-_SHORT_HISTORY:])
