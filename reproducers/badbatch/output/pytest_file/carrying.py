"""Copies the definitions that a test needs out of the user's modules, as plain source."""

import ast
import builtins
import keyword
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from badbatch.bundle.literals import literal
from badbatch.bundle.user_code.names import Definition, Import, binds, imported_name, reads
from badbatch.bundle.user_code.needed_modules import absolute_module
from badbatch.bundle.user_code.parsed_script import ParsedScript, Statement
from badbatch.bundle.user_code.pickling import GENERATED, MAIN
from badbatch.bundle.user_code.setup_statements import SetupStatements
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.output.results.files import COPY_OF

_NOT_CARRIED = {"exec", "eval", "__file__", "globals"}  # they reach for what a copy lacks


@dataclass(frozen=True)
class Carried:
    imports: tuple[str, ...] = ()  # of libraries
    blocks: tuple[str, ...] = ()
    has_script: bool = False  # some are of the script, whose own cannot be imported in their place


def carried(
    needed: Mapping[str, str],
    sources: Sequence[SourceFile],
    script: SourceFile | None,
    values: Mapping[str, Any],
    root: str,
) -> Carried:
    """Copies the code of the `needed` names. Raises `TypeError` if it cannot stand in one file.

    `needed` has the module of each name, `values` the script's globals that the bundle holds, and
    `root` the folder that the user's own modules are imported from.
    """
    files = {_module_of(each): each for each in sources if each.is_code}
    copier = _Copier(files | ({"__main__": script} if script else {}), values)
    for name, module in needed.items():
        copier.take("__main__" if module in MAIN else module, name, is_from_outside=True)
    blocks = tuple(copier.blocks(root))
    return Carried(tuple(copier.imports.values()), blocks, "__main__" in copier.statements)


class _Copier:
    """Collects the statements that some names need, across the user's modules.

    All modules share one namespace in the copy, so a name may have only one meaning.
    """

    def __init__(self, files: Mapping[str, SourceFile], values: Mapping[str, Any]) -> None:
        self.imports: dict[str, str] = {}
        self.statements: dict[str, set[Statement]] = {}  # a module follows those that it needs
        self._files, self._values = files, values
        self._parsed: dict[str, SetupStatements] = {}
        self._owners: dict[str, str] = {}
        self._offered: dict[str, set[str]] = defaultdict(set)  # to other modules, or to the test
        self._seen: set[tuple[str, str]] = set()

    def take(self, module: str, name: str, is_from_outside: bool = False) -> None:
        if name in _NOT_CARRIED or module not in self._files:
            raise TypeError(f"{module}.{name} cannot be copied")
        self._offered[module] |= {name} if is_from_outside else set()
        if (module, name) in self._seen:
            return
        self._seen.add((module, name))
        if not (found := self._recipe(module, name)) and not hasattr(builtins, name):
            self._take_starred(module, name)
        for statement in found:
            node = ast.parse(statement.text).body[0]
            if isinstance(node, Import):
                self._take_import(module, node)
                continue
            for bound in binds(node):
                self._own(bound, module)
            for read in sorted(reads(node)):
                self.take(module, read)
            self.statements.setdefault(module, set()).add(statement)

    def blocks(self, root: str) -> Iterator[str]:
        path = [f"sys.path.append({literal(root)})"]
        for module in sorted(self.statements, key=lambda each: each in ("__main__", GENERATED)):
            title = (
                "your statements"
                if module == GENERATED
                else f"what it needs of {self._files[module].file}"
            )
            title = " ".join(title.split())
            yield f"{COPY_OF} {title}.\n{_joined(sorted(self.statements[module]))}"
            names = sorted(x for x in self._offered[module] if self._owners.get(x) == module)
            if names and module not in ("__main__", GENERATED) and _is_importable(module):
                own = f"    from {module} import {', '.join(names)}  # noqa: F811"
                preferring = "with contextlib.suppress(ImportError):"
                yield "\n".join(
                    ["# Your own comes first, where it imports.", *path, preferring, own]
                )
                path = []

    def _recipe(self, module: str, name: str) -> Sequence[Statement]:
        if module == "__main__" and name in self._values:
            return [Statement(0, f"{name} = {literal(self._values[name])}")]
        return self._setup(module).recipe_for(name, "call").statements

    def _setup(self, module: str) -> SetupStatements:
        if module not in self._parsed:
            self._parsed[module] = SetupStatements(script := ParsedScript(self._files[module].text))
            self.imports |= {each.text: each.text for each in script.future_imports()}
        return self._parsed[module]

    def _take_import(self, module: str, node: Import) -> None:
        for alias in node.names:
            home = self._home(module, node) if isinstance(node, ast.ImportFrom) else alias.name
            if home not in self._files and home.partition(".")[0] not in self._files:
                self._own(imported_name(alias), f"{home} {alias.name}" if alias.asname else "")
                self.imports[ast.unparse(node)] = ast.unparse(node)
            elif isinstance(node, ast.Import) or alias.asname:
                raise TypeError(f"{alias.name} is known by another name")
            else:
                self.take(home, alias.name, is_from_outside=True)

    def _take_starred(self, module: str, name: str) -> None:
        nodes = (x for x in self._setup(module).script.tree.body if isinstance(x, ast.ImportFrom))
        homes = (self._home(module, node) for node in nodes if node.names[0].name == "*")
        home = next((x for x in homes if x in self._files and self._recipe(x, name)), None)
        if home is None:
            raise TypeError(f"{module} does not define {name}")
        self.take(home, name, is_from_outside=True)

    def _home(self, module: str, node: ast.ImportFrom) -> str:
        is_package = self._files[module].file.endswith("__init__.py")
        package = module if is_package else module.rpartition(".")[0]
        return absolute_module(node, package)

    def _own(self, name: str, owner: str) -> None:
        known = self._owners.setdefault(name, owner)
        if known != owner and (known in self._files or owner in self._files):
            raise TypeError(f"two things are called {name}")


def _joined(statements: Sequence[Statement]) -> str:
    """Sets definitions apart by two blank lines."""
    text, was_long = "", False
    for each in statements:
        is_long = isinstance(ast.parse(each.text).body[0], Definition)
        text += ("\n\n\n" if is_long or was_long else "\n") + each.text
        was_long = is_long
    return text.lstrip("\n")


def _module_of(source: SourceFile) -> str:
    return source.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _is_importable(module: str) -> bool:
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in module.split("."))
