"""torch's optimizers and schedulers, which adopt the tensors of a state that they load, and then write to them.

After `torch.load` those tensors are nobody else's. Ours are a stored value's, so these classes get copies.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

Replace = Callable[[Any], Any]


def replace_on_load(base: Any, replace: Replace) -> None:
    """Pass the items of a loaded state through `replace`, in this class and in every subclass.

    Some subclasses take the tensors before they call their base class, or never call it.
    """

    def init_subclass(cls: Any, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        _wrap(cls, replace)

    _wrap(base, replace)
    base.__init_subclass__ = classmethod(init_subclass)


def _wrap(cls: Any, replace: Replace) -> None:
    if callable(load := vars(cls).get("load_state_dict")):

        @functools.wraps(load)
        def load_state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
            return load(self, *_replaced(arguments, replace), **_replaced(options, replace))

        cls.load_state_dict = load_state_dict
    for subclass in cls.__subclasses__():
        _wrap(subclass, replace)


def _replaced(state: Any, replace: Replace) -> Any:
    """`state` itself if nothing in it is replaced."""
    if type(state) in (list, tuple):
        items = type(state)(_replaced(item, replace) for item in state)
        return state if all(new is old for new, old in zip(items, state, strict=True)) else items
    if not isinstance(state, dict):
        return replace(state)
    if changed := {key: new for key, old in state.items() if (new := _replaced(old, replace)) is not old}:
        (state := copy.copy(state)).update(changed)
    return state
