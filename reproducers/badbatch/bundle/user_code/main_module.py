"""Stands in for `__main__`, so that a pickle finds the script's classes without its training."""

import importlib.machinery
import linecache
import logging
import sys
import types
from collections.abc import Iterable
from pathlib import Path

from badbatch.bundle.user_code.names import Definition
from badbatch.bundle.user_code.parsed_script import ParsedScript, Statement, script_text
from badbatch.bundle.user_code.pickling import MAIN
from badbatch.bundle.user_code.setup_statements import SetupStatements
from badbatch.bundle.user_code.slicer import Slicer
from badbatch.bundle.user_code.sources import SourceFile, read_source, without_badbatch
from badbatch.contract.errors import BadInput

logger = logging.getLogger(__name__)


class MainModule:
    """Replaces this process's `__main__` on first use, and defines the script's names in it."""

    def __init__(self, candidates: Iterable[Path] = ()) -> None:
        """`candidates` are the files that may be the script."""
        self.source: SourceFile | None = None  # the statements that have run
        self.notes: list[str] = []
        self.gaps: dict[str, str] = {}  # the names that may lack their real value, each with why
        self._candidates = list(candidates)
        self._files: dict[Path, _ScriptFile] = {}
        self._module = types.ModuleType("__main__")
        # With this name in its spec, `multiprocessing` does not run the file in a new process.
        self._module.__spec__ = importlib.machinery.ModuleSpec("__main__", None)

    @property
    def scope(self) -> dict[str, object]:
        """The module's globals. Asking for them makes it `__main__`."""
        sys.modules.update(dict.fromkeys(MAIN, self._module))
        return vars(self._module)

    def run(self, source: SourceFile) -> None:
        """Runs a script that is already sliced, as `badbatch.save` embeds it."""
        self._set_source(source)
        try:
            self._execute(source.file, source.text)
        except ImportError:
            raise
        except (Exception, SystemExit) as error:
            raise _script_error(source.file, error) from error

    def define(self, name: str, builds_model: bool = False) -> None:
        """Runs the statements that `name` needs, if one of the candidates binds it."""
        if name in self.scope:
            return
        if (path := self._file_binding(name)) is None:
            logger.debug("None of the given files binds `__main__.%s`", name)
            return
        logger.debug("Took %s for the script, since it binds `%s`", path, name)
        self._candidates = [path]  # all other names come from the same script
        file = self._files[path]
        file.slicer.builds_model |= builds_model
        errors = self._run_statements(path.name, file, file.slicer.select(name))
        read = {name for each in file.executed for name, when in each.reads if when != "init"}
        for each in sorted(read - self.gaps.keys()):
            if line := file.setup.gap_in(each):
                self.gaps[each] = f"the replay cannot run {path.name}:{line} as it was run"
        note = f"The command-line options of {path.name} have their defaults in this replay."
        if file.setup.reads_options and note not in self.notes:
            self.notes.append(note)
        if errors and name not in self.scope:
            first = errors[0]
            raise first if isinstance(first, ImportError) else _script_error(path.name, first)

    def _run_statements(
        self, name: str, file: "_ScriptFile", statements: list[Statement]
    ) -> list[BaseException]:
        """Runs each one that has not run yet, and returns the errors of those that raised."""
        errors: list[BaseException] = []
        for statement in sorted(set(statements) - set(file.executed)):
            try:
                self._execute(name, script_text([*file.script.future_imports(), statement]))
            except (Exception, SystemExit) as error:
                # The replay may still work, if only a method that it never calls needs this.
                logger.debug("Left out %s:%d, which raised %r", name, statement.line, error)
                self.notes.append(f"{name}:{statement.line} was left out, as it raised {error!r}.")
                errors.append(error)
            else:
                file.executed.append(statement)
        self._set_source(SourceFile(name, script_text(file.executed)))
        return errors

    def _file_binding(self, name: str) -> Path | None:
        """Returns the candidate that defines `name`, or else the first that assigns to it."""
        for path in (path for path in self._candidates if path not in self._files):
            try:
                self._files[path] = _ScriptFile(without_badbatch(read_source(path)))
            except BadInput:
                if len(self._candidates) == 1:
                    raise
                logger.debug("Skipped %s in the search for the script: it does not parse", path)
        bindings = {
            path: self._files[path].script.bindings[name]
            for path in self._candidates
            if path in self._files
        }
        defining = [p for p, b in bindings.items() if any(isinstance(s, Definition) for s in b)]
        if len(defining) > 1:
            raise BadInput(
                "ambiguous_code",
                f"`__main__.{name}` is defined in {' and '.join(p.name for p in defining)}.",
                f"Give the script that saved the bundle first, as in `--code {defining[0].name}`.",
            )
        return next(iter(defining or (path for path in bindings if bindings[path])), None)

    def _set_source(self, source: SourceFile) -> None:
        self.source = source
        # Tracebacks and `inspect.getsource` read this cache, and the file may not exist here.
        linecache.cache[source.file] = (0, None, source.text.splitlines(True), source.file)

    def _execute(self, file: str, text: str) -> None:
        self.scope["__file__"] = file
        exec(compile(text, file, "exec", dont_inherit=True), self.scope)


class _ScriptFile:
    """A file that may be the script, and those of its statements that have run."""

    def __init__(self, text: str) -> None:
        self.script = ParsedScript(text)
        self.setup = SetupStatements(self.script)
        self.slicer = Slicer(self.setup.recipe_for)
        self.executed = self.script.future_imports()


def _script_error(file: str, error: BaseException) -> BadInput:
    return BadInput(
        "bad_code",
        f"The bundle needs a statement of {file} that raised {error!r}.",
        "Save with `badbatch.save`, which keeps the values that the script computed.",
    )
