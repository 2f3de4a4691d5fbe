"""The errors that a user can act on. Each message gives the cause and the remedy."""

from pathlib import Path


class PcaunetError(Exception):
    """The call, or its input as a whole, is unusable. Commands print the message and exit with 2."""


class DivergedError(PcaunetError):
    """Training gave a loss or weights that are not finite."""


class CaseError(PcaunetError):
    """One case is unusable. A batch records it, goes on, and exits with 1.

    The reader that finds the fault rarely knows the case, so `describe` adds its id afterwards.
    """

    def __init__(self, cause: str, remedy: str, file: Path | None = None) -> None:
        super().__init__(cause, remedy, file)
        self.cause, self.remedy, self.file = cause, remedy, file

    def __str__(self) -> str:
        where = f" ({self.file})" if self.file else ""
        return f"{self.cause}{where}. {self.remedy}"

    def describe(self, case_id: str) -> str:
        return f"case {case_id}: {self}"
