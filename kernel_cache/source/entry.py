"""A kernel's `entry`: the name of a C function, or a C++ name such as `ops::fill<float, 4>`."""

import re

from kernel_cache.errors import ArgumentError, brief

MAX_ENTRY_LETTERS = 2000

_QUALIFIED = r"(?:::)?[A-Za-z_]\w*(?:<>)?(?:::[A-Za-z_]\w*(?:<>)?)*(?:\(\))?"


def checked_cpp_name(text: str) -> str:
    """Return the name with its spaces tidied. It goes into generated code, so it may hold nothing but a name."""
    name = " ".join(text.split())
    is_plain = len(name) <= MAX_ENTRY_LETTERS and re.fullmatch(r"[\w:<>(),*&\[\] +\-/%!|.]+", name, re.ASCII)
    if not is_plain or re.search(r"/[/*]|<%|%>|%:", name) or not re.fullmatch(_QUALIFIED, _outline(name)):
        raise ArgumentError(f"entry: {brief(text)} is not the name of a function, such as add or ops::fill<float, 4>")
    return name


def split_overload(name: str) -> tuple[str, str | None]:
    """Return the name without its list of parameters, and what is in that list, if it has one."""
    if not name.endswith(")"):
        return name, None
    start = next(at for at in reversed(range(len(name))) if name[at:].count("(") == name[at:].count(")"))
    return name[:start], name[start + 1 : -1].strip()


def _outline(name: str) -> str:
    """Return the name with nothing between its outermost brackets, or nothing if they do not match."""
    outline, expected = "", list[str]()
    for letter in name:
        is_in_parentheses = ")" in expected  # where < and > may be comparisons
        is_closing = letter == ")" or (letter == ">" and not is_in_parentheses)
        if is_closing and (not expected or expected.pop() != letter):
            return ""
        outline += "" if expected else letter
        if letter == "(" or (letter == "<" and not is_in_parentheses):
            expected.append(")" if letter == "(" else ">")
    return re.sub(r" ?(::|[<(]) ?", r"\1", outline)
