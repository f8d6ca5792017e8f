"""Makes Triton 3.6's interpreter faster for the tests, without changing what it computes.

Most of its time goes to working out types and shapes, which are the same in each program and each round of a loop.
"""

import dataclasses
import functools

import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up():
    skip_overflow_conditions()
    if triton.__version__.startswith("3.6."):
        patch_once_a_launch()
        remember_types()
        remember_shapes()
        reduce_by_halves()


def skip_overflow_conditions():
    """They are computed always, and asserted only under `debug`."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_once_a_launch():
    """The interpreter patches all of `triton.language` again at each call of a device function, for a millisecond.

    Those patches last until the launch ends, so only the first for each set of modules does anything.
    """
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


def remembered(function, key):
    """Like `functools.cache`, for arguments that are slow to hash or cannot be."""
    results = {}

    def call(*args):
        name = key(*args)
        if name not in results:
            results[name] = function(*args)
        return results[name]

    return call


def remember_types():
    """A type's name tells it from all others."""
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
    TritonSemantic.computation_type_impl = remembered(
        TritonSemantic.computation_type_impl,
        lambda semantic, a, a_is_scalar, b, b_is_scalar, divides: (a.name, a_is_scalar, b.name, b_is_scalar, divides),
    )


def remember_shapes():
    init_block = tl.block_type.__init__
    init_tensor = tl.tensor.__init__

    def new_block(element, shape):
        block = object.__new__(tl.block_type)
        init_block(block, element, shape)
        return vars(block)

    def new_tensor(dtype):
        tensor = object.__new__(tl.tensor)
        init_tensor(tensor, None, dtype)
        return vars(tensor)

    def block_name(element, shape):
        return element.name, *[size.value if type(size) is tl.constexpr else size for size in shape]

    block_fields = remembered(new_block, block_name)
    tensor_fields = remembered(new_tensor, lambda dtype: dtype.name)

    def copy_block(block, element_ty, shape):
        block.__dict__.update(block_fields(element_ty, shape))

    def copy_tensor(tensor, handle, type):
        tensor.__dict__.update(tensor_fields(type), handle=handle)

    tl.block_type.__init__ = copy_block
    tl.tensor.__init__ = copy_tensor


def reduce_by_halves():
    """The interpreter calls a function of our own once for each element. A GPU, too, combines them in a tree."""
    by_elements = interpreter.ReduceOps.generic_reduce

    def reduce(self, inputs):
        if len(inputs) > 1 or self.axis is not None or self.keep_dims:
            return by_elements(self, inputs)
        dtype = inputs[0].dtype
        numbers = inputs[0].handle.data.flatten()
        while len(numbers) > 1:
            halves = [self.to_tensor(half, dtype) for half in numbers.reshape(2, -1)]
            numbers = self.combine_fn.fn(*halves).handle.data
        return [self.to_tensor(numbers[0], dtype)]

    interpreter.ReduceOps.generic_reduce = reduce
