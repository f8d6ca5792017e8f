"""Makes Triton's interpreter faster for the tests, without changing what it computes."""

import functools

import triton
import triton.language as tl
from triton.runtime import interpreter


def patch_once_a_launch():
    """The interpreter patches all of `triton.language` again at each call of a device function, for a millisecond.

    In 3.6 those patches last until the launch ends, so only the first for each set of modules does anything.
    """
    if not triton.__version__.startswith("3.6."):
        return
    patch = interpreter._patch_lang
    run = interpreter.InterpretedFunction.run
    patched = set()

    @functools.cache
    def languages(function):
        return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_if_needed(function):
        if languages(function) in patched:
            return None
        patched.add(languages(function))
        return patch(function)

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang = patch_if_needed
    interpreter.InterpretedFunction.run = run_afresh
