"""What the containers have in common: how they are stored and pickled, subclasses too."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

from shmarray._arrays import Array
from shmarray._client import store as stores
from shmarray._client.creation import Naming
from shmarray._pickling import culprits, sharing


class Container:
    """Each is made from its `_state`, a tuple that has its arrays. Its other attributes are in `__slots__`.

    A user's subclass is pickled with a dict instead, which has that state and the user's attributes.
    """

    __slots__ = ("__weakref__", "_state")
    _state: Any
    # Whether `info` finds its present length and size in its segment.
    _is_counted: ClassVar[bool] = False
    # Our class that this one is or derives from.
    _base: ClassVar[type["Container"]]

    def __init_subclass__(cls, abstract: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not abstract and not hasattr(cls, "_base"):
            cls._base = cls

    @abc.abstractmethod
    def _load(self, state: Any) -> None:
        """Set the other attributes."""

    def _shared_state(self, can_refer: Callable[[Array], bool]) -> Any:
        """The state to store, if only the arrays that pass `can_refer` may stay where they are."""
        return self._state

    def _reduce_values(self) -> Any:
        """A reduction of the base class that refers to no shared memory."""
        raise TypeError(
            f"this {type(self).__name__} cannot be copied or written to a file. Send it through multiprocessing or in "
            "a stream, attach it by name, or pickle `shmarray.ref` of it"
        )

    def _publish(self, state: Any, naming: Naming) -> None:
        """The end of each constructor."""
        self._set(state)
        # Without a name nobody attaches it, so a subclass need not be fit for pickling yet.
        shared = sharing.put(stores.current(), self if naming.name else self._as_base(), naming, depth=2)[1]
        self._set(shared._state, shared._attributes())

    def _set(self, state: Any, attributes: dict[str, object] | None = None) -> None:
        self._state = state
        self._load(state)
        for name, value in (attributes or {}).items():
            object.__setattr__(self, name, value)

    def _attributes(self) -> dict[str, object]:
        return {} if type(self) is self._base else culprits.attributes_of(self, after=self._base)

    def _as_base(self) -> "Container":
        plain = object.__new__(self._base)
        plain._set(self._state)
        return plain

    def _reduce_shared(self, can_refer: Callable[[Array], bool]) -> Any:
        state, attributes = self._shared_state(can_refer), self._attributes()
        return object.__new__, (type(self),), {"state": state, "attributes": attributes} if attributes else state

    def __reduce__(self) -> Any:
        if type(self) is self._base:
            return self._reduce_values()
        return object.__new__, (type(self),), {"state": self._as_base(), "attributes": self._attributes()}

    def __copy__(self) -> "Container":
        """Also of a subclass, whose reduction would share the base's memory."""
        make, arguments, *state = self._as_base()._reduce_values()
        copied = object.__new__(type(self))
        copied._set(state[0] if state else make(*arguments)._state, self._attributes())
        return copied

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self._set(getattr(state["state"], "_state", state["state"]), state["attributes"])
        else:
            self._set(state)
