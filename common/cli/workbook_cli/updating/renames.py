"""Reads the table of renames, whose first lines describe it, and applies it."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count

from workbook_cli import WorkbookError
from workbook_cli.updating import Files, source

TABLE = "common/cli/renames.txt"
ENTRY = re.compile(
    r"(?P<kind>header|name|step) (?P<old>\S+) -> (?P<new>\S+(?: \S+)*?)(?: in (?P<patterns>.+))?"
)
# A word that follows a type, or that is assigned to and is no member.
DECLARATION = re.compile(
    r"\b(?!(?:return|else|case|const|new)\b)\w+ (?=(?P<typed>\w+))"
    r"|(?<![.>:] )(?<!\.)\b(?P<assigned>\w+) ?=(?!=)"
)


@dataclass(frozen=True)
class Rename:
    """One line of the table."""

    kind: str
    old: str
    new: tuple[str, ...]
    patterns: tuple[str, ...]

    def applies_to(self, path: str) -> bool:
        if not self.patterns:
            return source.is_cpp(path)
        return any(fnmatchcase(path, f"chapters/{pattern}") for pattern in self.patterns)


@dataclass(frozen=True)
class Renames:
    """Lines of the table, in their order."""

    entries: tuple[Rename, ...]

    def step(self, key: str) -> str:
        """The new name of a step, as CHAPTER/N_name."""
        for entry in self.entries:
            key = entry.new[0] if (entry.kind, entry.old) == ("step", key) else key
        return key

    def path(self, exercise: str) -> str:
        """Where an exercise lies afterwards."""
        return exercise.replace(step_of(exercise), self.step(step_of(exercise)))

    def apply(self, text: str, path: str, published: str) -> str:
        """The renamed text. `published` is our text, from which this one was made.

        If the learner has given something of their own a name that we now take, theirs gets the
        prefix `my_`. Otherwise two different things would have one name.
        """
        if not self.entries:
            return text
        own_names = _declared_names(text, path) - _words(published, path)
        for entry in self.entries:
            if entry.kind == "step":
                path = Renames((entry,)).path(path)
            elif not entry.applies_to(path) or entry.old not in text:
                continue
            elif entry.kind == "header":
                text = _move_header(text, entry)
            else:
                (new,) = entry.new
                if new in own_names and entry.old in (words := _words(text, path)):
                    spare = next(x for n in count(1) if (x := f"{'my_' * n}{new}") not in words)
                    text = _replace_word(text, path, new, spare)
                    own_names.remove(new)
                text = _replace_word(text, path, entry.old, new)
                own_names.discard(entry.old)
        return text


def between(base: Files, target: Files) -> Renames:
    """The lines that have been appended from one commit to the other."""
    known, entries = (parse(files.get(TABLE, b"").decode()) for files in (base, target))
    return Renames(tuple(entry for entry in entries if entry not in known))


def parse(table: str) -> list[Rename]:
    """Every line of a table."""
    entries = []
    for line in filter(None, (" ".join(x.partition("#")[0].split()) for x in table.splitlines())):
        entry = ENTRY.fullmatch(line)
        if not entry or (" " in entry["new"] and entry["kind"] != "header"):
            raise WorkbookError(f"{TABLE} has a line that is no rename: {line}")
        new, patterns = entry["new"].split(), (entry["patterns"] or "").split()
        entries.append(Rename(entry["kind"], entry["old"], tuple(new), tuple(patterns)))
    return entries


def step_of(exercise: str) -> str:
    """The name that the progress file has for the exercise at this path."""
    return exercise.removeprefix("chapters/").rpartition(".")[0]


def _move_header(text: str, entry: Rename) -> str:
    include = rf'^([ \t]*#[ \t]*include[ \t]*["<]){re.escape(entry.old)}([">])'
    return re.sub(
        include,
        lambda line: "\n".join(f"{line[1]}{new}{line[2]}" for new in entry.new),
        text,
        flags=re.MULTILINE,
    )


def _replace_word(text: str, path: str, old: str, new: str) -> str:
    word = re.compile(rf"(?<!\w){re.escape(old)}(?!\w)")
    return source.edit_code(text, path, lambda code: word.sub(new, code))


def _words(text: str, path: str) -> set[str]:
    return set(re.findall(r"\w+", _bare(text, path)))


def _declared_names(text: str, path: str) -> set[str]:
    return {x["typed"] or x["assigned"] for x in DECLARATION.finditer(_bare(text, path))}


def _bare(text: str, path: str) -> str:
    return " ".join(part for part in source.code_of(text, path) if not part.startswith('"'))
