"""Prints Triton's hash of every kernel function. `test_hashing.py` runs this file with the interpreter off.

python kernel_hashes.py BUILD_DIR SEED [PIVOTS]
"""

import importlib
import json
import pkgutil
import random
import sys
from pathlib import Path

import kernels
import torch
import triton.language as tl
from triton.runtime.jit import JITCallable


def kernel_functions(ops):
    functions = {}
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        if ".kernels." in module.name:
            for name, value in vars(importlib.import_module(module.name)).items():
                if isinstance(value, JITCallable) and value.fn.__module__ == module.name:
                    functions[f"{module.name.removeprefix(ops.__name__)}.{name}"] = value
    return functions


def main(build, seed, pivots=None):
    ops = kernels.get_local_kernel(Path(build))
    if pivots is not None:
        importlib.import_module(f"{ops.__name__}._sampling.kernels.bands").PIVOTS = tl.constexpr(int(pivots))
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    functions = list(kernel_functions(ops).items())
    random.Random(seed).shuffle(functions)
    hashes = {}
    for name, function in functions:
        with driver.record(dry=True):
            driver.launch(function, 1, torch.device("cpu"))
        hashes[name] = function.cache_key
    print(json.dumps(hashes))


if __name__ == "__main__":
    main(*sys.argv[1:])
