"""The few things that an update asks of git."""

import io
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from workbook_cli import WorkbookError

EXECUTABLE, PLAIN = "100755", "100644"
# Git keeps these while one of its own commands waits to be continued.
UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")


@dataclass(frozen=True)
class Entry:
    """A file of a commit."""

    mode: str
    blob: str


@dataclass(frozen=True)
class Git:
    """The repository of a checkout."""

    root: Path

    def run(self, *arguments: str, stdin: bytes = b"", index: Path | None = None) -> bytes:
        """What a command prints. `index` stands in for the checkout's own."""
        run = self._try(*arguments, stdin=stdin, index=index)
        if run.returncode != 0:
            raise WorkbookError(f"git {arguments[0]} failed:\n{os.fsdecode(run.stderr).strip()}")
        return run.stdout

    def line(self, *arguments: str, stdin: bytes = b"", index: Path | None = None) -> str:
        """The same, for a command that prints one line."""
        return os.fsdecode(self.run(*arguments, stdin=stdin, index=index)).strip()

    def holds(self, commit: str) -> bool:
        """Whether `commit` is in the checkout's history."""
        return self._try("merge-base", "--is-ancestor", commit, "HEAD").returncode == 0

    def common_ancestor(self, commit: str) -> str:
        """The last commit that the checkout's history shares with that of `commit`."""
        if ancestor := self._try("merge-base", "HEAD", commit).stdout:
            return ancestor.decode().strip()
        raise WorkbookError(
            f"this checkout shares no history with {commit[:7]}. If it is a shallow clone, run "
            "`git fetch --unshallow` first."
        )

    def staged_tree(self) -> str:
        """What the index holds. It is an error if git is in the middle of something."""
        own_folder = Path(self.line("rev-parse", "--absolute-git-dir"))
        if self.run("ls-files", "--unmerged") or any((own_folder / x).exists() for x in UNFINISHED):
            raise WorkbookError(
                "git has unresolved conflicts, or is in the middle of a merge or a rebase. "
                "`git status` says how to finish or abort that. Nothing was changed."
            )
        return self.line("write-tree")

    def entries(self, tree: str) -> dict[str, Entry]:
        """The regular files of a commit or a tree."""
        entries = {}
        for record in self.run("ls-tree", "-r", "-z", tree).split(b"\0")[:-1]:
            fields, _, path = os.fsdecode(record).partition("\t")
            mode, _, blob = fields.split()
            if mode in (EXECUTABLE, PLAIN):
                entries[path] = Entry(mode, blob)
        return entries

    def files(self, tree: str, wanted: Callable[[str], bool] = bool) -> dict[str, bytes]:
        """The content of those files whose paths are `wanted`."""
        blobs = {path: entry.blob for path, entry in self.entries(tree).items() if wanted(path)}
        request = "".join(f"{blob}\n" for blob in blobs.values()).encode()
        reply = io.BytesIO(self.run("cat-file", "--batch=%(objectsize)", stdin=request))
        return {path: reply.read(int(reply.readline()) + 1)[:-1] for path in blobs}

    def store(self, content: bytes) -> str:
        """Returns the name of the new blob."""
        return self.line("hash-object", "-w", "--stdin", stdin=content)

    def commit_merge(self, other: str, changes: Mapping[str, Entry | None], message: str) -> str:
        """A merge of HEAD and `other`, which differs from HEAD by `changes`. No branch moves."""
        removed = Entry("0", "0" * len(other))
        records = "".join(
            f"{(entry or removed).mode} {(entry or removed).blob}\t{path}\0"
            for path, entry in changes.items()
        )
        with tempfile.TemporaryDirectory() as folder:
            index = Path(folder, "index")
            self.run("read-tree", "HEAD", index=index)
            self.run("update-index", "-z", "--index-info", stdin=os.fsencode(records), index=index)
            tree = self.line("write-tree", index=index)
        return self.line("commit-tree", tree, "-p", "HEAD", "-p", other, "-m", message)

    def merge_file(self, mine: bytes, base: bytes, theirs: bytes) -> bytes | None:
        """Git's three-way merge, or None if there is a conflict."""
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("mine", "base", "theirs")]
            for path, content in zip(paths, (mine, base, theirs), strict=True):
                path.write_bytes(content)
            run = self._try("merge-file", "--stdout", *map(str, paths))
        return run.stdout if run.returncode == 0 else None

    def _try(
        self, *arguments: str, stdin: bytes = b"", index: Path | None = None
    ) -> "subprocess.CompletedProcess[bytes]":
        return subprocess.run(
            ["git", *arguments],
            cwd=self.root,
            env=os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {}),
            input=stdin,
            capture_output=True,
            check=False,
        )
