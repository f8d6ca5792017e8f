"""Compiles the kernels that calls would launch, for a card that is not there. It needs Triton's interpreter off."""

import collections
import importlib
import re
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

# name: target, cores, bytes of shared memory that a program may use
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 166_912),
    "sm_86": (GPUTarget("cuda", 86, 32), 82, 101_376),
    "sm_89": (GPUTarget("cuda", 89, 32), 128, 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 148, 232_448),
    "sm_120": (GPUTarget("cuda", 120, 32), 170, 101_376),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 65_536),
}


class Launch:
    """One intercepted launch, specialised as Triton would specialise it."""

    def __init__(self, target, kernel, programs, arguments):
        self.target, self.kernel, self.programs = target, kernel, programs
        self.name = f"{kernel.fn.__module__.split('.kernels.')[1]}.{kernel.fn.__name__}"
        self.backend = make_backend(target)
        self.keywords = {"enable_fp_fusion": True}
        self.keywords |= {name: value for name, value in arguments.items() if name not in kernel.arg_names}
        binder = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        self.bound = binder(**arguments | self.keywords)
        self.variant = f"{self.name} {self.bound[1]} {self.bound[2]}"

    def compile(self):
        from triton.experimental.gluon._runtime import GluonASTSource  # fails under the interpreter

        options, signature, constants, attributes = self.kernel._pack_args(self.backend, self.keywords, *self.bound)
        source = (GluonASTSource if self.kernel.is_gluon() else ASTSource)(
            self.kernel, signature, constants, attributes
        )
        return triton.compile(source, target=self.target, options=options.__dict__)


def mixed_swizzles(ptx):
    """How many addresses in shared memory serve products in two layouts. ptxas 12.8 miscompiles the second of them."""
    modes = collections.defaultdict(set)
    for register, constant in re.findall(r"(?:or\.b64|add\.s64)\s+%rd\d+, (%rd\d+), (-?\d{19});", ptx):
        modes[register].add(int(constant) >> 62 & 3)
    return sum(len(each) > 1 for each in modes.values())


@contextmanager
def pretend(ops, card):
    """Sends CPU tensors down the GPU's path. Yields the list of launches, none of which runs."""
    target, cores, shared = CARDS[card]
    driver, dispatch = (
        importlib.import_module(f"{ops.__name__}.{name}") for name in ("_runtime.driver", "_runtime.dispatch")
    )
    launches = []

    def launch(kernel, programs, device, /, variant=None, **arguments):
        launches.append(Launch(target, kernel, programs, arguments))

    limits = driver.Card(target.arch if target.backend == "cuda" else 0, cores, shared)
    with (
        mock.patch.object(driver, "launch", launch),
        mock.patch.object(driver, "card", lambda device: limits),
        mock.patch.object(dispatch, "uses_triton", lambda tensor: True),
    ):
        yield launches
