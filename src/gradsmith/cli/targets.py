"""The loader of a command's target, which is written `file.py:name` or `package.module:name`."""

import atexit
import difflib
import importlib
import importlib.util
import itertools
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from gradsmith.errors import GradsmithError
from gradsmith.language.kinds import framework_of

_STDOUT, _STDERR = 1, 2
# The folders of the files loaded so far.
_FOLDERS: set[Path] = set()


def load(target: str) -> object:
    """The object that `target` names. The name may have dots. Whatever the import prints goes to stderr."""
    place, _, name = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise GradsmithError(f"`{target}` is not a target.\nWrite `file.py:name` or `package.module:name`.")
    with printing_to_stderr():
        return _member(load_module(place), name, place)


def has_name(target: str) -> bool:
    """Whether a target ends in `:name`. A bare file's path may hold a colon too, as after a drive."""
    return ":" in target and not os.path.exists(target) and not target.lower().endswith(".py")


def load_module(place: str) -> ModuleType:
    is_module = all(part.isidentifier() for part in place.split(".")) and not place.lower().endswith(".py")
    with printing_to_stderr():
        return _module(place) if is_module else _file(place)


def built(target: str, wanted: str) -> object:
    """What `target` names, or if that is a function or a class, what it returns."""
    found = load(target)
    if framework_of(type(found)) or not callable(found):
        return found
    with printing_to_stderr():
        try:
            return found()
        except Exception as error:
            raise GradsmithError(
                f"`{target}` raises {type(error).__name__} when called: {' '.join(str(error).split())}\n"
                f"Name a function that takes no arguments and returns {wanted}."
            ) from error


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keeps what users' code prints, from Python, from C or at exit, out of the command's own output."""
    sys.stdout.flush()
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, _STDOUT)
        os.close(kept)
        # Registered last, it runs first: before the target's own handlers, and before C's buffers drain.
        atexit.unregister(_close_output)
        atexit.register(_close_output)


def _close_output() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        os.dup2(_STDERR, _STDOUT)


def _module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    with _importing(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise GradsmithError(
        f"There is no module `{name}`.\nInstall its package, or name a file as `path/to/file.py:name`."
    )


def _file(place: str) -> ModuleType:
    path = Path(os.path.abspath(os.path.expanduser(place)))
    if not os.path.isfile(path):
        cause = f"`{place}` is a folder" if os.path.isdir(path) else f"There is no file `{place}`"
        raise GradsmithError(f"{cause}.\nName a Python file, absolutely or from the current folder.")
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and _origin(module) == path:
            return module
    root, parts = _package_of(path)
    _search_first(Path.cwd())
    _search_first(root)
    # As for a script, so that it can import its neighbours. In a package they must not hide other modules.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with _importing(place):
        if parts:
            package = importlib.import_module(".".join(parts))
            if _origin(package) == path:
                return package
            if _origin(package) == path.with_name("__init__.py"):
                return importlib.import_module(f"{package.__name__}.{path.stem}")
        return _execute(path)


def _origin(module: ModuleType) -> Path | None:
    # Through `vars`, since lazy modules import things when they are asked for an attribute.
    file = vars(module).get("__file__")
    return Path(file) if isinstance(file, str) else None


def _package_of(path: Path) -> tuple[Path, list[str]]:
    """The folder to import from, and the packages between it and the file."""
    root, parts = path.parent, list[str]()
    if path.suffix == ".py" and path.stem.isidentifier():
        while root.name.isidentifier() and (root / "__init__.py").is_file():
            root, parts = root.parent, [root.name, *parts]
    return root, parts


def _search_first(folder: Path) -> None:
    """Puts `folder` first on the path, and forgets earlier targets' modules that have a namesake in it."""
    importlib.invalidate_caches()
    earlier = _FOLDERS - {folder}
    for name, module in list(sys.modules.items()) if earlier else ():
        origin = _origin(module) if isinstance(module, ModuleType) else None
        top = name.partition(".")[0]
        is_theirs = origin is not None and any(
            origin == other / f"{top}.py" or origin.is_relative_to(other / top) for other in earlier
        )
        if is_theirs and (spec := PathFinder.find_spec(top, [str(folder)])) and spec.origin:
            del sys.modules[name]
    if folder != Path.cwd() or not _FOLDERS:
        _FOLDERS.add(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _execute(path: Path) -> ModuleType:
    stem = path.stem.replace(".", "_")
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in sys.modules)
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    # Pickle, dataclasses and compilers that parse Python all look a module up by its name.
    sys.modules[name] = module
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


@contextmanager
def _importing(place: str) -> Iterator[None]:
    """Hides the command's arguments from a script that parses its own, and reports a failure in one line."""
    arguments, sys.argv = sys.argv, [place]
    try:
        yield
    except SystemExit:
        raise GradsmithError(
            f"`{place}` exits while it is imported.\n"
            f'Put the code that runs it as a script under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        said = " ".join(str(error).split())
        is_encoding = any(sign in said for sign in ("null bytes", "codec can't decode", "Non-UTF-8"))
        fix = "Save it as UTF-8" if is_encoding else "Mend that, so that Python can import it"
        raise GradsmithError(
            f"`{place}` fails to import{_line_of(error)}: {type(error).__name__}: {said}\n{fix}."
        ) from error
    finally:
        sys.argv = arguments


def _line_of(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    files = [frame for frame in frames if frame.name == "<module>"]
    lines = [frame.lineno for frame in frames if files and frame.filename == files[0].filename]
    return f" ({os.path.basename(files[0].filename)}, line {lines[-1]})" if lines else ""


def _member(module: ModuleType, name: str, place: str) -> object:
    found: object = module
    for part in name.split("."):
        try:
            found = getattr(found, part)
        except AttributeError:
            close = difflib.get_close_matches(part, dir(found), n=1)
            hint = f"Did you mean `{close[0]}`?" if close else "Name something that its top level defines."
            raise GradsmithError(f"`{place}` has no `{name}`.\n{hint}") from None
    return found
