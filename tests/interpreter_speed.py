"""Spares Triton's interpreter the work that takes two fifths of its time in these tests. No result changes."""

import functools


def patch_language_once_a_launch(interpreter):
    """The interpreter replaces the builtins of `triton.language` for a launch, and again at every call of a function.

    The later times repeat what the first time for that function's module did, so they are left out.
    """
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patches = {}

    def patch_once(function):
        if function.__module__ not in patches:
            patches[function.__module__] = patch_language(function)
        return patches[function.__module__]

    @functools.wraps(launch)
    def launch_afresh(*arguments, **options):
        patches.clear()
        try:
            return launch(*arguments, **options)
        finally:
            patches.clear()

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
