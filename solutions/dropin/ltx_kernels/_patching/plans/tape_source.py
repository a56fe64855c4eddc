"""Writes the Python function that replays a tape."""

from collections.abc import Iterable, Sequence


class FunctionSource:
    """A function of named tensors, each of which it deletes after the last line that needs it."""

    def __init__(self) -> None:
        self._statements: list[list[str]] = []
        self._last_use: dict[str, int] = {}
        self._made: set[str] = set()

    def use(self, name: str) -> str:
        """Notes that the next statement reads this tensor."""
        self._last_use[name] = len(self._statements)
        return name

    def add(self, lines: list[str], results: Iterable[str]) -> None:
        """Appends a statement, whose last line assigns these names."""
        self._made.update(map(self.use, results))
        self._statements.append(lines)

    def free_names(self) -> list[str]:
        """The tensors that it reads and does not make."""
        return [name for name in self._last_use if name not in self._made]

    def lines(self, name: str, parameters: Sequence[str], returned: str) -> list[str]:
        for tensor, at in self._last_use.items():
            if at < len(self._statements):
                self._statements[at][-1] += f"; del {tensor}"
        body = [*(line for lines in self._statements for line in lines), f"return {returned}"]
        return [f"def {name}({', '.join(parameters)}):", *(f" {line}" for line in body)]
