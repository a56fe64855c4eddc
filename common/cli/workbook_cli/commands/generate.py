"""`generate`: rewrites everything that is derived, so that nothing can drift from its source.

Exercises are cut from the solutions. In Markdown, the text between `<!-- generated: KIND ... -->`
and `<!-- end -->` is made by the function that KINDS in blocks.py has under that name.
"""

import re
import shlex
from pathlib import Path

from workbook_cli import WorkbookError
from workbook_cli.base.display import note, say
from workbook_cli.base.paths import ROOT, relative
from workbook_cli.course import blocks, manifest, progress

BLOCK = re.compile(r"^(<!-- generated: (.*?) -->\n).*?^(?=<!-- end -->)", re.MULTILINE | re.DOTALL)
DOCUMENTS = ("README.md", "docs/**/*.md", "chapters/*/README.md")


def generate(check_only: bool) -> bool:
    """Brings derived files up to date, or only tells whether they are."""
    stale_steps = [step for step in manifest.all_steps() if step.learner_text() != step.skeleton()]
    if check_only:
        stale = [*(step.exercise for step in stale_steps), *_stale_documents()]
        for path in stale:
            say(f"{relative(path)} is out of date. Run ./workbook generate.")
        return not stale
    with progress.transaction() as changes:
        backups = {step: changes.replace_exercise(step, step.skeleton()) for step in stale_steps}
    for step, backup in backups.items():
        kept = f", and kept the old one as {relative(backup)}" if backup else ""
        note(f"Wrote {relative(step.exercise)}{kept}")
    refresh_documents()
    return True


def refresh_documents() -> None:
    """Fills the generated blocks of the lessons and the manual."""
    for path, text in _stale_documents().items():
        path.write_text(text, encoding="utf-8")
        note(f"Wrote {relative(path)}")


def _stale_documents() -> dict[Path, str]:
    stale = {}
    for path in (path for pattern in DOCUMENTS for path in sorted(ROOT.glob(pattern))):
        text = path.read_text(encoding="utf-8")
        if (filled := _fill(path, text)) != text:
            stale[path] = filled
    return stale


def _fill(path: Path, text: str) -> str:
    def render(block: re.Match[str]) -> str:
        kind, *arguments = shlex.split(block[2])
        if kind not in blocks.KINDS:
            raise WorkbookError(f"{relative(path)} asks for an unknown block, {kind!r}.")
        return f"{block[1]}{blocks.KINDS[kind](*arguments)}\n"

    return BLOCK.sub(render, text)
