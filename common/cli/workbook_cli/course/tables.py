"""What the generated tables share: their form, and the names of the implementations."""

from collections.abc import Iterable, Sequence

from workbook_cli.course.results import Row

NAMES = {
    "ours": "ours",
    "fp8": "ours in FP8",
    "bf16": "ours in bf16",
    "dense int8": "dense, in 8 bits",
    "dense": "dense, in bf16",
    "copy": "a plain copy",
    "eager": "PyTorch",
    "compile": "`torch.compile`",
    "compile tuned": "`torch.compile`, whole and tuned",
    "fp8+compile": "torchao's FP8, compiled",
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
    "cublas_fp8": "cuBLAS's FP8",
    "cudnn": "cuDNN",
    "cudnn unfused": "cuDNN, then our add",
    "flash": "FlashAttention 2",
    "efficient": "PyTorch's memory-efficient kernel",
    "unfused": "cuBLAS, then our kernel",
    "liger": "Liger",
    "torchvision": "torchvision",
    "triton": "Triton",
    "cute": "CuTe",
    "diffusers": "diffusers' module",
}
NOT_MEASURED = "Not measured yet: run `./workbook bench` on an H100."


def markdown(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A header that starts with `>` aligns its column to the right."""
    rule = ["---:" if header.startswith(">") else "---" for header in headers]
    lines = [[header.removeprefix(">") for header in headers], rule, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def origin(row: Row) -> str:
    """The line below a table that names the card and the software."""
    return f"<sub>Recorded on one {row['device']}: {row['versions']}.</sub>"
