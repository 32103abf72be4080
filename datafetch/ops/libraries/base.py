"""The base class of what datafetch knows about a transform library."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from datafetch.ops.subclass import per_class
from datafetch.values.reach import attributes_of


class FinishedCall(NamedTuple):
    """What the recorder saw of an op's call, for its library to work out what the op drew."""

    has_chance: bool  # whether the op has a probability `p` of running
    drawn: Any  # what one of its `drawing_methods` returned, or None
    returned_its_input: bool


class Library:
    """The conventions of one library's ops. The defaults suit a plain callable object.

    A library is never imported: its classes are recognised by the package that their code lives in.
    """

    # Whether a user's subclass of one of its ops follows the same conventions.
    covers_subclasses = False
    # The methods besides __call__ through which its containers run an op. They take the data as keywords.
    keyword_call_methods: tuple[str, ...] = ()
    # The methods through which its pipelines run an op that is not callable. The data is their first argument.
    call_methods: tuple[str, ...] = ()
    # The keywords of a call that are options, and so no part of the data.
    call_options: frozenset[str] = frozenset()
    # The methods through which an op draws its random parameters, and returns them.
    drawing_methods: tuple[str, ...] = ()
    # The private methods of an op, and functions of its module, that apply one named choice: (data, name, ...).
    choice_methods: tuple[str, ...] = ()
    choice_functions: tuple[str, ...] = ()
    # Whether its containers call an op once for each item of a list, as for the patches of an image.
    maps_over_lists = False
    # Whether its containers may hold so many modules that they look like a network.
    has_large_containers = False

    def __init__(self, package: str = "", op_attributes: tuple[str, ...] = ()) -> None:
        """`op_attributes` are where its containers keep their ops. Any other callable that they hold is a detail."""
        self.package, self.op_attributes = package, op_attributes

    def name_of(self, op: Any) -> str:
        """The name of an op that is an object."""
        return type(op).__name__

    def attributes(self, op: Any) -> dict[str, Any]:
        """The attributes among which an op's settings are."""
        attributes = attributes_of(op)
        return {**attributes.get("_buffers", {}), **attributes}

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        """What the op drew in the call that just ended, with `fired` if it may do nothing."""
        return {}

    def passes_values_directly(self, op: Any) -> bool:
        """Whether this container runs no code between its ops, so that one's output is the next one's input."""
        return False

    def is_part_of_loading(self, op: Any) -> bool:
        """Whether this callable produces samples, and so is no op."""
        return False

    def names_in_order(self, dataset: Any) -> bool:
        """Whether the sample that the dataset's loading callables got last is the one that the dataset gives next."""
        return False

    def names_of(self, sample: Any) -> tuple[str | None, str | None]:
        """The name and the file of a sample that a loading callable is given."""
        return None, None

    def file_finder(self, dataset: Any) -> Callable[[int], str | None] | None:
        """The function that gives the file of each of a dataset's samples, where the library has its own way."""
        return None

    def must_keep_its_class(self, module: Any) -> bool:
        """Whether a module inside one of this library's containers cannot be intercepted. Its ops still are."""
        return False


@per_class
def constructor_arguments(cls: type) -> frozenset[str]:
    """The names of the arguments of a class's constructor, and of its bases' constructors."""
    constructors = [inspect.unwrap(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base)]
    codes = [constructor.__code__ for constructor in constructors if hasattr(constructor, "__code__")]
    names = {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    signature = getattr(vars(cls).get("__init__"), "__signature__", None)
    return frozenset(names | set(signature.parameters if signature else ()))


def constructor_attributes(op: object) -> dict[str, Any]:
    """The attributes that are named after a constructor's argument, for ops that also store what they last drew."""
    return {name: item for name, item in attributes_of(op).items() if name in constructor_arguments(type(op))}
