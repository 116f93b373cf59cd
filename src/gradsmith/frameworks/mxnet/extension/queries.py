"""What the extension asks of Python while MXNet builds a graph or queues a call, in 64-bit words."""

import enum
import threading
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice

from gradsmith.frameworks.mxnet.extension import scripts
from gradsmith.frameworks.mxnet.extension.steps import DTYPES, TYPE_CODES
from gradsmith.frameworks.mxnet.form import WRITTEN, Form, axis_in, read
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime import operands
from gradsmith.runtime.operands import Shape

# MXNet's mark for a dtype, a rank or a length that it has yet to infer.
_UNKNOWN = -1


class Topic(enum.IntEnum):
    FORM = 0
    SHAPES = 1
    TYPES = 2
    SCRIPTS = 3


class Validity(enum.IntEnum):
    ERROR = 0
    FOR_NOW = 1
    FOR_GOOD = 2  # the extension may remember this answer


# For good: the engine may still have a form's kernels in its queue when Python is done with the op.
_forms: list[Form] = []
_ids: dict[Form, int] = {}
_numbering = threading.Lock()


def answer(topic: Topic, question: bytes) -> tuple[Validity, bytes]:
    validity = Validity.FOR_GOOD
    if topic is Topic.FORM:
        text = question.decode(errors="replace")
        # A name in a file means the op that has it at the time of loading.
        validity = Validity.FOR_GOOD if text in WRITTEN else Validity.FOR_NOW
        result = _describe(WRITTEN.get(text) or read(text))
    else:
        words = iter(array("q", question))
        form = _forms[next(words)]
        result = {Topic.SHAPES: _shapes, Topic.TYPES: _types, Topic.SCRIPTS: _scripts}[topic](form, words)
    return validity, array("q", result).tobytes()


def _describe(form: Form) -> list[int]:
    draws = any(program.noise for program in form.programs())
    with _numbering:
        if form not in _ids:
            _ids[form] = len(_forms)
            _forms.append(form)
    return [
        _ids[form],
        len(form.tensors),
        draws,
        len(form.numbers),
        len(form.program().graph.outputs),
        *scripts.kept(form),
    ]


def _read_shapes(words: Iterator[int]) -> list[Shape | None]:
    return [None if rank == _UNKNOWN else tuple(islice(words, rank)) for rank in words]


def _is_known(shape: Shape | None) -> bool:
    return shape is not None and _UNKNOWN not in shape


def _shapes(form: Form, words: Iterator[int]) -> list[int]:
    """The inputs' shapes and the result's, as far as they follow from each other."""
    *given, result = _read_shapes(words)
    if len(given) == 1 and form.data:
        given[0] = result = _merged(given[0], result)
    _fill_in_vectors(form, given)
    known = [shape for shape in given if shape is not None and _is_known(shape)]
    if len(known) == len(given):
        result = operands.result_shape(form.program(), form.shapes(known))
    return [
        word
        for shape in (*given, result)
        for word in ((_UNKNOWN,) if shape is None else (len(shape), *shape))
    ]


def _merged(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return b if a is None else a
    return tuple(other if length == _UNKNOWN else length for length, other in zip(a, b, strict=True))


def _fill_in_vectors(form: Form, shapes: list[Shape | None]) -> None:
    """A vector of no known length has one element for each of the data's channels."""
    data = shapes[form.tensors.index(form.data[0])] if form.data else None
    for name, axis in form.axes if data else ():
        assert data is not None
        at, along = form.tensors.index(name), axis_in(data, axis)
        if along is not None and -len(data) <= along < len(data) and not _is_known(shapes[at]):
            shapes[at] = (data[along],)


def _types(form: Form, words: Iterator[int]) -> list[int]:
    """As in MXNet's own operators, a tensor of no known dtype takes that of the others."""
    *given, result = words
    floats = [code for code in (result, *given) if DTYPES.get(code) in FLOAT_DTYPES]
    if _UNKNOWN in given and not floats:
        return [*given, result]
    given = [floats[0] if code == _UNKNOWN else code for code in given]
    return [*given, TYPE_CODES[form.dtypes(_names(given)).result]]


def _names(codes: Sequence[int]) -> list[str]:
    return [DTYPES[code] for code in codes]


def _scripts(form: Form, words: Iterator[int]) -> list[int]:
    dtypes = _names(list(islice(words, len(form.tensors))))
    return scripts.words(form, [shape or () for shape in _read_shapes(words)], dtypes)
