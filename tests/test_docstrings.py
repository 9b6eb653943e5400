"""Every name in an `__all__`, and its public methods, document their arguments and shapes."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
from torch import Tensor

import asrkit
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.stream import Stream
from asrkit.inference.transcript import Alternative, Transcript, Word

PACKAGE = Path(asrkit.__file__).parent
SHAPE = re.compile(r"\((B|T|U|V|\.\.\.|\w+,)[^()]*\)")  # such as (B, T, dim) or (V + 1,)
TENSOR = re.compile(r"\b(Tensor|Padded)\b")


def public_names():
    for path in sorted(PACKAGE.rglob("*.py")):
        if re.search(r"^__all__\b", path.read_text(), re.MULTILINE):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            yield from (f"{module}.{name}" for name in importlib.import_module(module).__all__)


def parameters(function):
    found = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {name: str(x.annotation) for name, x in found.items() if name not in ("self", "cls")}


def entries(docstring):
    """The text for each name under `Args:` or `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: {4}.*\n)+)", f"{docstring}\n", re.MULTILINE)
    return dict(re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", "".join(sections), re.MULTILINE))


def gaps(value):
    """What the docstrings of a function, or of a class and its public members, leave out."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    if not docstring or docstring.startswith(f"{value.__name__}("):  # a dataclass makes one up
        yield "it has no docstring"
    documented = entries(docstring)
    arguments = parameters(value.__init__ if inspect.isclass(value) else value)
    for name, annotation in arguments.items():
        if name not in documented:
            yield f"Args lacks {name}"
        elif TENSOR.search(annotation) and not SHAPE.search(documented[name]):
            yield f"Args lacks the shape of {name}"
    for name in sorted(documented.keys() - arguments.keys()):
        if not hasattr(value, name):
            yield f"Args has {name}, which is no argument"
    if inspect.isclass(value):
        for name, member in vars(value).items():
            if not name.startswith("_") or name in ("__call__", "__getitem__"):
                yield from (f"{name} {gap}" for gap in member_gaps(member))


def member_gaps(member):
    """A method may name its arguments in backticks instead of under `Args:`."""
    function = member.fget if isinstance(member, property) else inspect.unwrap(member)
    if not inspect.isfunction(function):
        return
    docstring = inspect.cleandoc(function.__doc__ or "")
    if not docstring:
        yield "has no docstring"
    for name in parameters(function):
        if f"`{name}`" not in docstring and name not in entries(docstring):
            yield f"does not name {name}"
    if TENSOR.search(str(function.__annotations__)) and not SHAPE.search(docstring):
        yield "gives no shape"


@pytest.mark.parametrize("path", [*public_names()])
def test_a_public_name_documents_its_arguments_and_shapes(path):
    module, _, name = path.rpartition(".")
    assert [*gaps(getattr(importlib.import_module(module), name))] == []


@pytest.mark.parametrize("kind", [Transcript, Word, Alternative])
def test_a_result_documents_its_attributes(kind):
    assert entries(inspect.cleandoc(kind.__doc__)).keys() == parameters(kind.__init__).keys()


@pytest.mark.parametrize(
    "method", [Recognizer.transcribe, Recognizer.stream, Stream.feed, Stream.finish]
)
def test_a_method_of_a_returned_object_documents_its_arguments(method):
    assert [*member_gaps(method)] == []


def test_each_package_of_the_interface_is_covered():
    packages = {path.rpartition(".")[0] for path in public_names()}
    assert packages >= {"asrkit", "asrkit.data", "asrkit.losses", "asrkit.nn"}


def test_each_kind_of_gap_is_found():
    class Layer:
        """A layer.

        Args:
            weight: its weight.
            width: its width.
        """

        def __init__(self, weight: Tensor, dim: int): ...

        def forward(self, x: Tensor): ...

    assert [*gaps(Layer)] == [
        "Args lacks the shape of weight",
        "Args lacks dim",
        "Args has width, which is no argument",
        "forward has no docstring",
        "forward does not name x",
        "forward gives no shape",
    ]
    assert [*gaps(lambda: None)] == ["it has no docstring"]
