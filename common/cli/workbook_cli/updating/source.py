"""Source text: how a file was saved, and which parts of it are code."""

import codecs
import re
from collections.abc import Callable

CPP_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inl")
SUFFIXES = (*CPP_SUFFIXES, ".py", ".txt")

_STRING = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_LONG_STRING = r'"""(?:\\.|[^\\])*?"""'
# A number comes first because of 1'000, and an f-string because it holds code.
_CPP_PIECE = re.compile(
    rf"(?P<code>\b\d[\w']*)|(?P<comment>//[^\n]*|/\*.*?\*/)|{_STRING}", re.DOTALL
)
_PYTHON_PIECE = re.compile(
    rf"(?P<code>\bf(?:{_LONG_STRING}|{_STRING}))|(?P<comment>#[^\n]*|^ *{_LONG_STRING})"
    rf"|{_LONG_STRING}|{_STRING}",
    re.DOTALL | re.MULTILINE,
)


def is_cpp(path: str) -> bool:
    """Whether the file is C++ or CUDA. Any other has Python's comments, and its indents count."""
    return path.endswith(CPP_SUFFIXES)


def decode(content: bytes) -> str:
    """The text with LF line ends. Bytes that are not UTF-8 survive `encode`."""
    return content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def encode(text: str, original: bytes) -> bytes:
    """`text` with the line ends and the byte-order mark of `original`."""
    if text == decode(original):
        return original
    if b"\r\n" in original:
        text = text.replace("\n", "\r\n")
    encoding = "utf-8-sig" if original.startswith(codecs.BOM_UTF8) else "utf-8"
    return text.encode(encoding, "surrogateescape")


def lines_of(text: str) -> list[str]:
    """Each line with its end, which the last one is given if it has none."""
    return [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []


def code_of(text: str, path: str) -> list[str]:
    """What is left without comments and layout. Texts that agree in this are the same program."""
    bare = _pieces(path).sub(lambda piece: " " if piece["comment"] else piece[0], text)
    if is_cpp(path):
        return re.findall(rf"{_STRING}|\w+|[-+*/%<>=!&|^:]+|\S", bare)
    return [line.rstrip() for line in bare.split("\n") if line.strip()]


def edit_code(text: str, path: str, edit: Callable[[str], str]) -> str:
    """Applies `edit` to the code, and to what comments quote in backticks. Prose stays as it is."""
    parts, position = [], 0
    for piece in _pieces(path).finditer(text):
        if not piece["code"]:
            parts.append(edit(text[position : piece.start()]))
            quoted = re.sub(r"`[^`\n]*`", lambda quote: edit(quote[0]), piece[0])
            parts.append(quoted if piece["comment"] else piece[0])
            position = piece.end()
    return "".join(parts) + edit(text[position:])


def _pieces(path: str) -> re.Pattern[str]:
    return _CPP_PIECE if is_cpp(path) else _PYTHON_PIECE
