"""Descriptions of FlashInfer's compiled modules, which need no building here."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

logger = logging.getLogger("flashinfer.jit")  # SGLang sets its level


class MissingJITCacheError(RuntimeError):
    """For programs that catch it. It is never raised."""


@dataclass(frozen=True)
class JitSpec:
    """Names a module of the original, whose job our own kernels do."""

    name: str

    def build_and_load(self) -> NoReturn:
        raise NotImplementedError(f"there is no compiled {self.name} module to load; call the public functions")


def build_jit_specs(specs: Iterable[JitSpec], verbose: bool = False, skip_prebuilt: bool = True) -> None:
    """Builds nothing, since each of our kernels is compiled at its first launch."""


def gen_jit_spec(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"gen_jit_spec (a module from CUDA sources) is not supported, so {name} cannot be built")


def spec_generator(name: str) -> Callable[..., JitSpec]:
    """A `gen_*_module` function. Its arguments choose a variant of the original's kernel, and are not read."""

    def generate(*args: Any, **kwargs: Any) -> JitSpec:
        return JitSpec(name)

    return generate
