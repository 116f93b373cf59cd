"""A recording's file: safetensors, with everything but the arrays as JSON in its metadata.

Files outlive releases. Every later one must read versions 1 and 2 as docs/recordings.md describes them.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from gradsmith.errors import GradsmithError
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools import files
from gradsmith.tools.model import nested
from gradsmith.tools.record.content import VERSION, Content, Draw, RecordedCall, RecordedModule, Weight
from gradsmith.tools.record.values import Stored, from_json, to_json

FORMAT = "gradsmith-recording"
DTYPES = (*FLOAT_DTYPES, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_ELEMENTS = ("F64", "F32", "BOOL", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)))
# safetensors reads no longer header than this many bytes.
_HEADER_LIMIT = 100_000_000
_SMALLER = (
    "Record fewer calls, such as a shorter sequence or one part of the model, and pass lists as tensors."
)
_AGAIN = "Copy it again, or make a new one with `gs.record(model, x).save(path)`."


class Recording:
    """The result of `gs.record`. Pass it to `gs.diff`, or save it for another environment."""

    def __init__(self, content: Content):
        self._content = content

    def save(self, path: files.PathLike) -> None:
        """Writes one safetensors file. If that fails, any earlier file stays as it was."""
        content = self._content
        manifest = json.dumps(_to_manifest(content), allow_nan=False)
        metadata = {"format": FORMAT, "version": str(VERSION), "manifest": manifest}
        _check_header(metadata, _keys(content), content)
        with files.replacing(files.as_path(path, "`save`")) as temporary:
            try:
                safetensors.numpy.save_file(
                    {key: content.read(key) for key in _keys(content)}, temporary, metadata
                )
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error

    def __repr__(self) -> str:
        content = self._content
        return f"<recording of {content.modules[0].type} in {content.framework}: {len(content.calls)} calls>"


@contextmanager
def opened(source: Recording | files.PathLike, tool: str = "`gs.diff`") -> Iterator[Content]:
    """The content, which reads each array from the file only when it is asked for."""
    if isinstance(source, Recording):
        yield source._content
        return
    if not isinstance(source, str | os.PathLike):
        raise GradsmithError(
            f"{tool} needs a path or a recording as its first argument, and got a `{type(source).__name__}`."
            f"\nPass `gs.record(reference, x)` or the file that it has saved, and then the port."
        )
    path = files.as_path(source, tool)
    with _open(path) as file:
        metadata = file.metadata() or {}
        _check_version(path, metadata)
        try:
            content = _from_manifest(
                json.loads(metadata["manifest"]), file.get_tensor, int(metadata["version"])
            )
            _check(content, file)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, RecursionError) as error:
            raise GradsmithError(f"The recording `{path}` is damaged ({error!r:.200}).\n{_AGAIN}") from error
        yield content


def _check_header(metadata: dict[str, str], keys: set[str], content: Content) -> None:
    # Each array has an entry too: its key, its shape, and at most 70 bytes for its dtype and its place.
    size = len(json.dumps(metadata)) + sum(len(f"{key}{content.read(key).shape}") + 70 for key in keys)
    if size > _HEADER_LIMIT:
        raise GradsmithError(f"The recording of {len(content.calls):,} calls {_too_long(size)}")


def _too_long(size: int) -> str:
    limit = f"the limit of safetensors is {_HEADER_LIMIT // 10**6} MB"
    return f"needs a header of {size / 1e6:.1f} MB, and {limit}.\n{_SMALLER}"


def _open(path: Path) -> Any:
    if not path.is_file():
        raise GradsmithError(
            f"There is no file `{path}`.\nName one that `gs.record(model, x).save` has written."
        )
    try:
        return safetensors.safe_open(path, "np")
    except OSError as error:
        raise GradsmithError(f"Cannot read `{path}`: {error}.\nCheck its permissions.") from error
    except safetensors.SafetensorError as error:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
        if _HEADER_LIMIT < size < path.stat().st_size:
            raise GradsmithError(f"`{path}` {_too_long(size)}") from error
        raise GradsmithError(
            f"`{path}` is cut short, or is not a safetensors file ({error}).\n{_AGAIN}"
        ) from error


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise GradsmithError(
            f"`{path}` is a safetensors file, but not a recording. It may be a checkpoint.\n"
            f"Load it into the model, and then write a recording with `gs.record(model, x).save(path)`."
        )
    if metadata.get("version") not in [str(number + 1) for number in range(VERSION)]:
        raise GradsmithError(
            f"`{path}` has the format version {metadata.get('version')}, and this release reads 1 to "
            f"{VERSION}.\nUpgrade gradsmith here, or record again with this one."
        )


def _stored(content: Content) -> Iterator[Stored]:
    yield from (weight.value for weight in content.weights)
    for call in content.calls:
        yield from nested.leaves([call.arguments, call.result], Stored).values()


def _keys(content: Content) -> set[str]:
    keys = {key for stored in _stored(content) for key in (stored.key, stored.grad) if key is not None}
    for call in content.calls:
        tables = call.weight_grads, call.updates, *call.result_grads.values()
        keys.update((draw.key for draw in call.draws), *(table.values() for table in tables))
    return keys


def _to_manifest(content: Content) -> dict[str, Any]:
    return {
        "framework": content.framework,
        "modules": [asdict(module) for module in content.modules],
        "weights": [{**vars(weight), "value": to_json(weight.value)} for weight in content.weights],
        "calls": [
            {
                **vars(call),
                "arguments": to_json(call.arguments),
                "result": to_json(call.result),
                "draws": [draw._asdict() for draw in call.draws],
            }
            for call in content.calls
        ],
    }


def _from_manifest(manifest: Any, read: Any, version: int) -> Content:
    modules = [
        RecordedModule(
            _names(one),
            _typed(one["type"], str),
            _typed(one["training"], bool),
            _typed(one.get("settings", {}), dict),
        )
        for one in manifest["modules"]
    ]
    weights = [
        Weight(
            _names(one),
            _typed(one["trainable"], bool),
            _typed(from_json(one["value"]), Stored),
            _typed(one.get("persistent", True), bool),
        )
        for one in manifest["weights"]
    ]
    calls = [
        RecordedCall(
            _typed(one["name"], str),
            _typed(one["parent"], int | None),
            _typed(from_json(one["arguments"]), dict),
            from_json(one["result"]),
            _typed(one["weight_grads"], dict),
            _typed(one["inline"], bool),
            _typed(one["skipped"], str | None),
            [Draw(_typed(draw["order"], int), draw["kind"], draw["key"]) for draw in one.get("draws", [])],
            _typed(one.get("random", False), bool),
            _typed(one.get("updates", {}), dict),
            _typed(one.get("result_grads", {}), dict),
            _typed(one.get("overwrites", False), bool),
        )
        for one in manifest["calls"]
    ]
    for call in calls:
        if version == 1 and call.skipped == "it draws random numbers":
            call.skipped, call.random = None, True
    return Content(_typed(manifest["framework"], str), modules, weights, calls, read, version)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} has the wrong type")
    return value


def _names(entry: Any) -> list[str]:
    first, *others = _typed(entry["names"], list)
    return [_typed(name, str) for name in (first, *others)]


def _check(content: Content, file: Any) -> None:
    """Everything that the rest of the code takes for granted, from the header alone."""
    if missing := _keys(content) - set(file.keys()):
        raise ValueError(f"the tensor {missing.pop()} is missing")
    headers = {key: file.get_slice(key) for key in _keys(content)}
    shapes = {key: header.get_shape() for key, header in headers.items()}
    modules = {module.names[0] for module in content.modules}
    weights = {weight.names[0]: shapes[weight.value.key] for weight in content.weights}
    facts = {
        "it starts with the model": content.modules[0].names[0] == content.calls[0].name == "",
        "dtypes are known": all(header.get_dtype() in _ELEMENTS for header in headers.values())
        and all(stored.dtype in DTYPES for stored in _stored(content)),
        "gradients fit": all(shapes[one.grad or one.key] == shapes[one.key] for one in _stored(content))
        and all(
            weights[name] == shapes[key] for call in content.calls for name, key in call.weight_grads.items()
        )
        and all(
            result in nested.leaves(call.result, Stored)
            and shapes[key] == shapes[nested.leaves(call.arguments, Stored)[path].key]
            for call in content.calls
            for result, parts in call.result_grads.items()
            for path, key in parts.items()
        ),
        "updates are of its weights": all(name in weights for call in content.calls for name in call.updates),
        "noise is uniform or normal": all(
            draw.kind in ("uniform", "normal") and headers[draw.key].get_dtype() == "F32"
            for call in content.calls
            for draw in call.draws
        ),
        "calls are of its modules": all(call.name in modules for call in content.calls),
        "calls follow their parents": content.calls[0].parent is None
        and all(call.parent in range(index) for index, call in enumerate(content.calls) if index),
    }
    for fact, holds in facts.items():
        if not holds:
            raise ValueError(f"it is not so that {fact}")
