"""Cuts out of the user's loop the statements that lead from a call of the model to a failing line.

Take this body of a loop, where the last line fails:

    optimizer.zero_grad()
    scores = model(x)
    print(scores.shape)
    y = y.to(device)
    loss = F.cross_entropy(scores.view(-1, CLASSES), y.view(-1))

The excerpt is the second line and the last. It reads `model`, `x`, `y`, `F` and `CLASSES`, whose
values are taken from the failed frame. `y` has been moved already, so that line must not run again.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from badbatch.bundle.user_code.names import Definition, binds, changes, reads, root_name, stored_in
from badbatch.bundle.user_code.parsed_script import statements_in, text_around

MAX_STARTS = 12
_DRAW = re.compile(r"\b(rand\w*|multinomial|poisson|bernoulli)\(")
_INDEX_DRAW = re.compile(r"\b(randint|randrange|multinomial)")
_SCOPES = (ast.For, ast.While, ast.FunctionDef, ast.Module)


@dataclass(frozen=True)
class Excerpt:
    first_line: int
    lines: tuple[str, ...]  # as they stand in the file, with the other statements blank
    reads: frozenset[str]  # the names whose values it needs before it starts
    model_calls: tuple[ast.Call, ...]
    draws: Mapping[str, ast.stmt]  # for each of `reads` that was drawn at random, where
    redraws: bool  # it draws indices before the model's call, so a replay would get other ones


def excerpts(
    source: str,
    line: int,
    is_model_call: Callable[[ast.Call], bool],
    fixed: Collection[str],
    optimizers: Collection[str],
) -> Iterator[Excerpt]:
    """Yields the excerpt that starts at the model's call, then those that start earlier.

    One that needs a value which has since been overwritten is left out. `fixed` names the models
    and the like, which are taken as they are and never built again.
    """
    tree = ast.parse(source)
    around = [tree, *(x for x in ast.walk(tree) if isinstance(x, ast.stmt) and _spans(x, line))]
    outer = [x for x in around if not isinstance(x, ast.stmt) or _is_compound(x)]
    scope = next(x for x in reversed(outer) if isinstance(x, _SCOPES))
    simple = [x for x in statements_in(scope) if not _is_compound(x)]
    for number, failing in enumerate(simple):
        if _spans(failing, line):  # with semicolons, any of several may be the one
            yield from _ending_at(
                failing, simple[:number], outer, source, is_model_call, fixed, optimizers
            )


def _ending_at(
    failing: ast.stmt,
    earlier: list[ast.stmt],
    around: Sequence[ast.AST],
    source: str,
    is_model_call: Callable[[ast.Call], bool],
    fixed: Collection[str],
    optimizers: Collection[str],
) -> Iterator[Excerpt]:
    certain = {id(x) for node in around for x in ast.iter_child_nodes(node)}
    kept = _feeding(failing, earlier, certain, fixed, bool(reads(failing) & {*optimizers}))
    calls = [
        x for node in kept for x in ast.walk(node) if isinstance(x, ast.Call) and is_model_call(x)
    ]
    if not calls:
        return
    call = min(each.lineno for each in calls)
    starts = sorted({x.lineno for x in kept if x.lineno <= call})
    for start in starts[::-1][:MAX_STARTS]:
        some = _without_applied([x for x in kept if x.lineno >= start], call, fixed)
        inner = [x for x in around if _spans(x, some[0].lineno)][-1]  # the block that holds them
        blocks = [x for x in statements_in(inner) if _is_compound(x) and _holds_any(x, some)]
        needed, first = _free_names(some, blocks), min(x.lineno for x in (*some, *blocks))
        is_stale = any(_is_overwritten(name, some, earlier, fixed) for name in needed)
        if not is_stale:
            lines = _blanked(source.split("\n"), inner, some, first)
            redraws = any(_INDEX_DRAW.search(ast.unparse(x)) for x in some if x.lineno < call)
            yield Excerpt(first, lines, needed, tuple(calls), _draws(needed, earlier), redraws)


def _draws(names: Collection[str], earlier: list[ast.stmt]) -> dict[str, ast.stmt]:
    setting = (x for x in earlier if not _only_moves(x))
    latest = {name: node for node in setting for name in binds(node) if name in names}
    return {name: node for name, node in latest.items() if _DRAW.search(ast.unparse(node))}


def _is_overwritten(
    name: str, kept: list[ast.stmt], earlier: list[ast.stmt], fixed: Collection[str]
) -> bool:
    """Returns whether the variable has changed since the excerpt's first statement read it."""
    first_read = next((x.lineno for x in kept if name in reads(x)), kept[0].lineno)
    changes = (x for x in earlier if x.lineno >= first_read and not _only_moves(x))
    return any(name in _writes(x, fixed) for x in changes)


def _only_moves(node: ast.stmt) -> bool:
    """Returns whether it is as `x = x.to(device)` is, whose result can be moved again."""
    match node:
        case ast.Assign([ast.Name(a)], ast.Call(ast.Attribute(ast.Name(b), "to" | "cuda"))):
            return a == b
    return False


def _feeding(
    failing: ast.stmt,
    earlier: list[ast.stmt],
    certain: set[int],
    fixed: Collection[str],
    needs_gradients: bool,
) -> list[ast.stmt]:
    """Returns `failing` and the statements that it depends on. `certain` ones always ran."""
    kept, needed = [failing], reads(failing)
    for node in reversed(earlier):
        if _writes(node, fixed) & needed or (needs_gradients and _calls_backward(node)):
            kept.insert(0, node)
            replaced = set(binds(node)) if id(node) in certain else set()
            needed = (needed - replaced) | reads(node)
    return kept


def _without_applied(kept: list[ast.stmt], call: int, fixed: Collection[str]) -> list[ast.stmt]:
    """Drops statements such as `y = y - 1`, whose effect the frame's value of `y` already has."""
    left: list[ast.stmt] = []
    for node in kept[:-1]:
        written = _writes(node, fixed)
        is_new = all(written.isdisjoint(reads(x) | _writes(x, fixed)) for x in left)
        is_computed = any(_writes(x, fixed) & reads(node) for x in left) or _spans(node, call)
        if is_computed or not (written and is_new and written <= reads(node)):
            left.append(node)
    return [*left, kept[-1]]


def _free_names(kept: list[ast.stmt], blocks: list[ast.stmt]) -> frozenset[str]:
    free: set[str] = set()
    bound: set[str] = set()
    for node in sorted((*kept, *blocks), key=lambda node: node.lineno):
        parts: list[ast.stmt | ast.expr] = [*_header(node)] if _is_compound(node) else [node]
        stored = {name for part in parts for name in stored_in(part)}
        targets = stored if _is_compound(node) else set()  # apart, `x` in `as x` looks like a read
        free |= {name for part in parts for name in reads(part)} - bound - targets
        bound |= stored
    return frozenset(free)


def _blanked(lines: list[str], block: ast.AST, kept: list[ast.stmt], first: int) -> tuple[str, ...]:
    """Returns the lines from `first` on, without the statements that are dropped."""
    last, margin = kept[-1].end_lineno or first, _indent(lines[first - 1])
    dropped = [
        x for x in statements_in(block) if first <= x.lineno <= last and not _holds_any(x, kept)
    ]
    for node in reversed(dropped):  # so that the columns of earlier ones stay right
        end = node.end_lineno or node.lineno
        before, after = text_around(node, lines)
        after = after.partition(";")[2].lstrip()
        after = "" if after.startswith("#") or _is_compound(node) else after
        # It may be all that its branch holds.
        is_alone = not (after or before.rstrip().endswith(";")) and len(before) > margin
        left = (before + (after or ("pass" if is_alone else ""))).rstrip("; \t")
        lines[node.lineno - 1 : end] = [left, *[""] * (end - node.lineno)]
    return tuple(lines[first - 1 : last])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _writes(node: ast.stmt, fixed: Collection[str]) -> set[str]:
    """Returns the names that a statement binds, or changes as in `x[0] = 1` and `x.clamp_(0)`."""
    return {*binds(node), *filter(None, map(root_name, changes(node)))} - {*fixed}


def _header(node: ast.stmt) -> Iterator[ast.expr]:
    """Yields the expressions in the first line of an `if`, a `with` or a loop."""
    for part in ast.iter_child_nodes(node):
        parts = ast.iter_child_nodes(part) if isinstance(part, ast.withitem) else [part]
        yield from (each for each in parts if isinstance(each, ast.expr))


def _calls_backward(node: ast.stmt) -> bool:
    return any(isinstance(x, ast.Attribute) and x.attr == "backward" for x in ast.walk(node))


def _is_compound(node: ast.stmt) -> bool:
    return isinstance(node, Definition) or any(True for _ in statements_in(node))


def _spans(node: ast.AST, line: int) -> bool:
    return not isinstance(node, ast.stmt) or node.lineno <= line <= (node.end_lineno or 0)


def _holds_any(node: ast.stmt, kept: list[ast.stmt]) -> bool:
    return any(x in kept for x in ast.walk(node))
