"""The tables of docs/models.md, from what tests/dropin/test_every_model.py has recorded."""

import json
from collections import Counter
from typing import Any

from workbook_cli import WorkbookError
from workbook_cli.base.paths import ROOT
from workbook_cli.course.tables import markdown

RECORD = ROOT / "docs/results/models.json"
#: Those of diffusers' folders of models that have a table of their own.
FOLDERS = ("transformers", "unets", "controlnets", "autoencoders")
KINDS_OF_FLOPS = ("Linear", "attention", "convolution")


def describe(part: str) -> str:
    """`part` is `summary`, `untested`, one of FOLDERS, or `others` for the remaining folders."""
    record = json.loads(RECORD.read_text(encoding="utf-8"))
    classes: dict[str, Any] = record["classes"]
    tested = {name: entry for name, entry in classes.items() if "untested" not in entry}
    if part == "summary":
        tiers = Counter(entry["tier"] for entry in tested.values())
        return (
            f"diffusers {record['diffusers']} has {len(classes)} model classes, and {len(tested)} "
            f"are tested: {tiers['fused blocks']} get fused blocks, {tiers['layers']} get layers, "
            f"and {tiers['none']} run none of our kernels."
        )
    if part == "untested":
        reasons = [(f"`{x}`", classes[x]["untested"]) for x in classes if x not in tested]
        return markdown(("Class", "Is not tested because"), reasons)
    if part not in (*FOLDERS, "others"):
        raise WorkbookError(f"the table of supported models has no part {part!r}.")
    rows = []
    for name, entry in tested.items():
        if part == (entry["folder"] if entry["folder"] in FOLDERS else "others"):
            percent = entry["percent"]
            shares = (f"{percent[x]}%" if x in percent else "" for x in KINDS_OF_FLOPS)
            rows.append((f"`{name}`", entry["tier"], *shares))
    return markdown(("Class", "Tier", ">Linear", ">Attention", ">Convolution"), rows)
