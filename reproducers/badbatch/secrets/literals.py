"""Masks the secrets in Python source, which still runs afterwards with each line in its place.

Only literals and comments change. A literal is judged by the name that the code gives it.
"""

import ast
import contextlib
import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Collection, Iterator

from badbatch.secrets.patterns import (
    MASK,
    is_secret,
    masked,
    masked_bytes,
    masked_secret,
    secret_arguments,
    secrets_in,
)

_COMMENT = re.compile(r"#[^\r\n]*")
_FIELD = re.compile(r"""(\{[^{}'"]*\})""")  # of an f-string, if it holds no text itself
_STATEMENT = re.compile(r"^[ \t]*(def|class|import|from) ", re.MULTILINE)


def secrets_in_source(source: str) -> set[str]:
    """Returns the literals that are secrets by their names."""
    tree = _parsed(source)
    return {_text_of(each) for each in _secret_literals(tree)} if tree else set()


def masked_source(source: str, known: Collection[str] = ()) -> str:
    """Returns the source with stars over its secrets, and over each of the `known` ones."""
    if not (tree := _parsed(source)):
        return masked(source, known)
    named = set(_secret_literals(tree))
    known = {*known, *map(_text_of, named)}
    data = source.encode()  # the tree counts columns in bytes
    starts = [0, 0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]

    def with_masked_comments(code: bytes) -> str:
        return _COMMENT.sub(lambda comment: masked(comment[0], known), code.decode())

    pieces, done = [], 0
    for node in sorted(_literals(tree), key=lambda each: (each.lineno, each.col_offset)):
        assert node.end_lineno and node.end_col_offset is not None
        start, end = starts[node.lineno] + node.col_offset, starts[node.end_lineno]
        pieces.append(with_masked_comments(data[done:start]))
        done = end + node.end_col_offset
        pieces.append(_masked_literal(node, data[start:done].decode(), node in named, known))
    return "".join([*pieces, with_masked_comments(data[done:])])


def masked_file(data: bytes, known: Collection[str] = ()) -> bytes:
    """Does the same for the contents of a Python file, in the encoding that it declares."""
    encoding = "utf-8"
    with contextlib.suppress(SyntaxError):  # Python cannot import it, but it may hold a secret
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    source = masked_source(data.decode(encoding, errors="replace"), known)
    return source.encode(encoding, errors="backslashreplace")


def masked_string(value: str, known: Collection[str] = ()) -> str:
    """Masks a string of a program's. One that holds code, as for `exec`, is masked as code."""
    return masked_source(value, known) if _STATEMENT.search(value) else masked(value, known)


def _masked_literal(
    node: ast.Constant | ast.JoinedStr, written: str, is_named: bool, known: Collection[str]
) -> str:
    if isinstance(node, ast.JoinedStr):
        return _masked_f_string(node, written, known)
    old = node.value
    new: str | bytes | None = None
    if isinstance(old, bytes):
        new = MASK.encode() * len(old) if is_named else masked_bytes(old, known)
    elif isinstance(old, str):
        new = masked_secret(old) if is_named else masked_string(old, known)
    if new == old:
        return written
    if isinstance(old, str) and isinstance(new, str) and written.count(old) == 1:
        return written.replace(old, new)
    line_ends = "\n" * written.count("\n")
    return f"({new!r}{line_ends})" if line_ends else repr(new)


def _masked_f_string(node: ast.JoinedStr, written: str, known: Collection[str]) -> str:
    fixed = "".join(_text_of(x) if isinstance(x, ast.Constant) else "{}" for x in node.values)
    secrets = secrets_in(fixed) | {x for x in known if masked(x, [x]) != x}
    pieces = _FIELD.split(written)
    for secret in secrets:
        pieces[::2] = (each.replace(secret, MASK * len(secret)) for each in pieces[::2])
    return "".join(pieces)


def _literals(tree: ast.AST) -> Iterator[ast.Constant | ast.JoinedStr]:
    """Yields the strings, bytes and f-strings, but none that is part of an f-string."""
    pending = [tree]
    while pending:
        match node := pending.pop():
            case ast.JoinedStr() | ast.Constant(str() | bytes()):
                yield node
            case _:
                pending += ast.iter_child_nodes(node)


def _secret_literals(tree: ast.AST) -> Iterator[ast.Constant]:
    for node in ast.walk(tree):
        for name, value in _named_values(node):
            yield from (x for x in _alternatives(value) if is_secret(name, _text_of(x)))
        if isinstance(node, ast.List):  # perhaps a command line
            words = [_text_of(x) if isinstance(x, ast.Constant) else "" for x in node.elts]
            for at, (prefix, _) in secret_arguments(words).items():
                yield from () if prefix else _alternatives(node.elts[at])


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yields each expression that the node gives a name, with that name."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) | ast.Dict(targets, values):
            yield from zip(map(_name_of, targets), values, strict=False)
        case ast.Assign(targets, value):
            yield from ((_name_of(target), value) for target in targets)
        case ast.AnnAssign(target, value=value) | ast.Compare(
            target, [ast.Eq() | ast.NotEq()], [value]
        ):
            yield _name_of(target), value
        case ast.arguments():
            positional = [each.arg for each in (*node.posonlyargs, *node.args)]
            yield from zip(reversed(positional), reversed(node.defaults), strict=False)
            yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.Call(function, arguments, keywords):
            called = _name_of(function)
            yield from ((each.arg or "", each.value) for each in keywords)
            # `login(key=...)` says more than `key`.
            yield from ((f"{called}_{each.arg}", each.value) for each in keywords)
            if called in ("get", "getenv", "setdefault", "putenv") and len(arguments) == 2:
                yield _name_of(arguments[0]), arguments[1]
            defaults = [each.value for each in keywords if each.arg == "default"]
            yield from itertools.product(map(_name_of, arguments), defaults)


def _alternatives(value: ast.expr | None) -> Iterator[ast.Constant]:
    """Yields the literals that the expression may come to, as in `token or "..."`."""
    match value:
        case ast.Constant(str() | bytes()):
            yield value
        case ast.List(parts):  # of keys, and not of names
            literals = (literal for part in parts for literal in _alternatives(part))
            yield from (each for each in literals if re.search(r"\d", _text_of(each)))
        case ast.BoolOp(values=parts) | ast.Tuple(parts):
            yield from (literal for part in parts for literal in _alternatives(part))
        case ast.IfExp(_, first, second):
            yield from (*_alternatives(first), *_alternatives(second))


def _name_of(node: ast.expr | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)):
            return name
        case ast.Subscript(slice=key):
            return _name_of(key)
    return ""


def _text_of(literal: ast.Constant) -> str:
    value = literal.value
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes, which are not our affair
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
