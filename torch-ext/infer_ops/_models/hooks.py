"""Carries the user's forward hooks over to a model's copy, and notices when one of them changes what it is shown.

Our loop packs rows into one and reads prompts in chunks. That is harmless to a hook that only looks, or that treats all
tokens alike. The first edit therefore stops the pass, so that the view can find out which kind this is.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from . import private


class HookEdited(Exception):
    pass


class Hooks:
    def __init__(self, copies: dict[Module, Module]) -> None:
        self.are_muted = False
        self.may_edit = False
        self.editors: set[int] = set()  # the hooks that have edited since this was last cleared
        self.identities: list[int] = []
        self.hooked: set[Module] = set()  # among the copies
        for module, twin in copies.items():
            for hook in private.user_hooks(module):
                self.identities.append(hook.key)
                self.hooked.add(twin)
                private.add_hook(twin, hook, self._watched(module, hook))

    @property
    def exist(self) -> bool:
        return bool(self.identities) or private.has_global_hooks()

    def _watched(self, module: Module, hook: private.Hook) -> Callable[..., Any]:
        def watched(twin: Module, *shown: Any) -> Any:
            if hook.is_torchs_own:  # such as weight_norm, which sets a weight on the module that is about to run
                return hook.function(twin, *shown)
            if self.are_muted or hook.key not in hook.table:
                return None
            tensors = [each for each in private.tree_leaves(shown) if isinstance(each, Tensor)]
            versions = private.versions(tensors)
            try:
                result = hook.function(module, *shown)
            except IndexError:  # it may have counted on rows that packing has joined
                self._note_edit(hook)
                raise
            returned = [each for each in private.tree_leaves(result) if isinstance(each, Tensor)]
            is_replaced = any(all(each is not given for given in tensors) for each in returned)
            if is_replaced or private.versions(tensors) != versions:
                self._note_edit(hook)
            return result

        return watched

    def _note_edit(self, hook: private.Hook) -> None:
        self.editors.add(hook.key)
        if not self.may_edit:
            raise HookEdited
