"""Breaks lines of generated code, so that each fits the usual width."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise

WIDTH = 88
INDENT = "    "
_TOKEN = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [][(){}] | ,\s """, re.VERBOSE)


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + part if part else "" for line in lines for part in line.split("\n")]


def wrapped(lines: Iterable[str]) -> list[str]:
    """Breaks each long line, which is a whole statement, at its brackets. Cuts comments short."""
    return [part for line in lines for part in _wrapped(line)]


def _wrapped(line: str) -> Iterator[str]:
    text = line.lstrip()
    margin = line[: len(line) - len(text)]
    if len(line) > WIDTH and text.startswith("#"):
        yield f"{line[: WIDTH - 3].rstrip()}..."
    elif len(line) <= WIDTH or not (parts := _longest_bracket(text)):
        yield line
    else:
        head, items, tail = parts
        yield margin + head
        yield from _body(items, margin + INDENT, is_call=head[-2:-1].isalnum())
        yield margin + tail


def _body(items: list[str], margin: str, is_call: bool) -> Iterator[str]:
    joined = ", ".join(items)
    if len(margin + joined) <= WIDTH:
        yield margin + joined
    elif not any(char in joined for char in "([{\"'") and not is_call:  # numbers
        yield from textwrap.wrap(
            joined, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
        )
    else:
        for item in items:
            yield from _wrapped(f"{margin}{item.removesuffix(',')},")


def _longest_bracket(text: str) -> tuple[str, list[str], str] | None:
    """Returns the text up to the longest outer bracket, the items in it, and the rest."""
    depth, spans, cuts = 0, [], [0]
    for token in _TOKEN.finditer(text):
        if token[0] in "([{":
            depth += 1
            cuts = [token.end()] if depth == 1 else cuts
        elif token[0] in ")]}":
            depth -= 1
            if depth == 0:
                spans.append([*cuts, token.start()])
        elif token[0].startswith(",") and depth == 1:
            cuts.append(token.end())
    cuts = max(spans, key=lambda span: span[-1] - span[0], default=[0, 0])
    if cuts[0] == cuts[-1]:
        return None
    items = [text[a:b].removesuffix(", ") for a, b in pairwise(cuts)]
    return text[: cuts[0]], items, text[cuts[-1] :]
