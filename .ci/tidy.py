"""Runs clang-tidy: `python .ci/tidy.py BUILD FILE...`, from the root of the checkout.

Nearly all of clang-tidy's time goes into the libraries' headers. So like files are first checked as
one text, which reads those headers once: those of all chapters, or those of any other folder. Only
if a text is not clean, be it for a finding or because two files use one name, is it taken apart,
into folders and then into files. The verdict on a single file counts.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRATCH = Path(".build/lint")
OUTER_NAMESPACE = re.compile(r"^namespace ([\w:]+) \{", re.MULTILINE)
QUOTED_INCLUDE = re.compile(r'^#include "(.*)"', re.MULTILINE)
MEMBER_DEFINITION = re.compile(r"^\w.* [A-Z]\w*::\w+\(", re.MULTILINE)
# Those of a compile command's flags that decide what the source means.
MEANINGFUL_FLAG = re.compile(r"(?<= )(?:-std=|-D|-I|-isystem )(?:\\.|\"[^\"]*\"|\S)+")


def cuda_flags(build: Path) -> list[str]:
    """clang does not read nvcc's flags, so CUDA files get flags of their own."""
    [nvcc] = re.findall(r"\nCMAKE_CUDA_COMPILER:\w+=(.*)", (build / "CMakeCache.txt").read_text())
    toolkit = Path(nvcc).resolve().parents[1]
    # clang insists on this header, which the kernels do not use and NVIDIA's nvcc wheels lack.
    (SCRATCH / "curand_mtgp32_kernel.h").touch()
    return [
        *("-x", "cuda", "-std=c++20", f"--cuda-path={toolkit}", "--cuda-gpu-arch=sm_90a"),
        *("--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"),
        *("-Xclang", "-target-sdk-version=13.0"),
        "-D_CG_CLUSTER_INTRINSICS_AVAILABLE",  # Or cooperative groups hides its clusters.
        *(f"-I{Path(folder).resolve()}" for folder in ("common", "tests")),
        *("-isystem", f"{toolkit}/include/cccl", "-idirafter", str(SCRATCH)),
    ]


def cpp_flags(build: Path) -> dict[Path, list[str]]:
    """The flags of each file that the build compiles."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        is_unity = file.parent.name == "Unity"  # CMake's list of files to compile as one.
        for source in QUOTED_INCLUDE.findall(file.read_text()) if is_unity else [file]:
            meaningful = MEANINGFUL_FLAG.findall(entry["command"])
            flags[Path(source).resolve()] = shlex.split(" ".join(meaningful))
    return flags


def isolated(file: Path, number: int) -> str:
    """The file's text in a namespace of its own, unless other code needs its names as they are."""

    def located(include: re.Match[str]) -> str:
        beside = file.parent / include[1]
        return f'#include "{beside.resolve()}"' if beside.exists() else include[0]

    text = QUOTED_INCLUDE.sub(located, file.read_text())
    outer = OUTER_NAMESPACE.search(text)
    if outer is None or file.with_suffix(".h").exists() or MEMBER_DEFINITION.search(text):
        return text
    if f"{outer[1]}::" in text or f"using namespace {outer[1]};" in text:
        return text
    return OUTER_NAMESPACE.sub(rf"namespace \1::file_{number} {{", text)


def join(files: list[Path]) -> Path:
    joined = SCRATCH / "_".join(files[0].parts)
    joined.write_text("".join(isolated(file, number) for number, file in enumerate(files)))
    return joined


def findings(file: Path, flags: list[str]) -> str:
    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", str(file), "--", *flags]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{file}:\n{run.stdout}{run.stderr}" if run.returncode != 0 else ""


def check(files: list[Path], flags: dict[Path, list[str]]) -> bool:
    if len(files) == 1:
        messages = findings(files[0], flags[files[0]])
        print(messages, end="", flush=True)
        return not messages
    if not findings(join(files), max((flags[file] for file in files), key=len)):
        return True
    parts = grouped(files, key=lambda file: file.parent)
    if len(parts) == 1:
        parts = [[file] for file in files]
    print(f"Checking the files of {os.path.commonpath(files)} in {len(parts)} parts", flush=True)
    verdicts = [check(part, flags) for part in parts]
    return all(verdicts)


def grouped(files: list[Path], key: Callable[[Path], Hashable]) -> list[list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return list(groups.values())


def main(build: Path, files: list[Path]) -> int:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    compiled, cuda = cpp_flags(build), cuda_flags(build)
    flags = {}
    for file in files:
        if file.suffix != ".cu" and file.resolve() not in compiled:
            sys.exit(f"{build} does not compile {file}. Run ./workbook test first.")
        flags[file] = cuda if file.suffix == ".cu" else compiled[file.resolve()]

    def kind(file: Path) -> Hashable:
        is_in_chapter = file.parent.name[:1].isdigit()
        return (file.parents[1], *flags[file]) if is_in_chapter else (file.parent, file.suffix)

    largest_first = sorted(grouped(files, kind), key=len, reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(lambda group: check(group, flags), largest_first))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))
