"""Records which releases of diffusers and peft our forwards mirror, and shows how those differ.

    python tests/dropin/record_fingerprints.py FOLDER...

Each folder holds one release, as `pip install --no-deps --target FOLDER diffusers==X` leaves it.
Name every supported release of a library, oldest first; one that is not named keeps its record.
Read each difference that this prints against our forward before you commit the result.
"""

import ast
import difflib
import importlib
import itertools
import sys
from pathlib import Path

import target

TABLE = target.REPOSITORY / "solutions/dropin/ltx_kernels/_forwards/fingerprints.py"
HEADER = '''"""The versions of each mirrored function, from tests/dropin/record_fingerprints.py."""

# ruff: noqa: E501
# fmt: off
FINGERPRINTS: dict[str, tuple[str, ...]] = {
'''


def find_source(release, module, path):
    """The text of a function, following `from ... import`; or None if the release lacks it."""
    file = release / f"{module.replace('.', '/')}.py"
    if not file.exists():
        return None
    text = file.read_text(encoding="utf-8")
    scope = ast.parse(text)
    for node in scope.body:
        if isinstance(node, ast.ImportFrom) and path.split(".")[0] in (a.name for a in node.names):
            home = ".".join([*module.split(".")[: -node.level or 0], node.module])
            return find_source(release, home, path)
    for name in path.split("."):
        scope = next((node for node in scope.body if getattr(node, "name", "") == name), None)
        if scope is None:
            return None
    first = min(node.lineno for node in (scope, *scope.decorator_list))
    return "\n".join(text.splitlines()[first - 1 : scope.end_lineno])


def main(releases):
    sys.path.insert(0, str(target.PACKAGE_ROOT))
    mirroring = importlib.import_module("ltx_kernels._forwards.mirroring")
    replacements = importlib.import_module("ltx_kernels._patching.patch").REPLACEMENTS
    recorded = mirroring.FINGERPRINTS
    lora = importlib.import_module("ltx_kernels._forwards.layers.fused.lora")
    checkpoints = importlib.import_module("ltx_kernels._patching.plans.checkpoints")
    names = {lora.MIRRORED, checkpoints.MIRRORED, *(y for x in replacements for y in x.mirrored)}
    lines = []
    for name in sorted(names):
        own = [release for release in releases if (release / name.partition(".")[0]).is_dir()]
        sources = [find_source(release, *name.split(":")) for release in own]
        if not any(sources) and (own or name not in recorded):
            sys.exit(f"No release defines {name}.")
        versions = {mirroring.digest(x) if x else mirroring.ABSENT: x or "" for x in sources}
        versions = versions or dict.fromkeys(recorded[name])
        if set(versions) != set(recorded.get(name, ())):
            print(f"{name}: {len(versions)} version(s)")
            for old, new in itertools.pairwise(versions.values()):
                print(*difflib.unified_diff(old.split("\n"), new.split("\n"), n=2), sep="\n")
        lines.append(f"    {name!r}: {tuple(versions)!r},\n".replace("'", '"'))
    TABLE.write_text(HEADER + "".join(lines) + "}\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(folder) for folder in sys.argv[1:]])
