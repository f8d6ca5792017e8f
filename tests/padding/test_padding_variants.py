"""Padding finds its compiled kernel by a `variant`, which must differ wherever Triton would compile another."""

import importlib
import itertools

import pytest
import torch

triton = pytest.importorskip("triton")


def make_calls(ops):
    """Sizes and strides of 1, multiples of 16 and neither, tensors on and off a 16-byte boundary, and every option."""
    dtypes = (torch.int32, torch.int64)
    shapes = [(1, 1), (16, 16), (3, 5), (2049, 2), (3, 5, 1), (3, 5, 7), (2, 2, 8), (2, 2, 16)]
    for dtype, lengths_dtype, shape, shift in itertools.product(dtypes, dtypes, shapes, (0, 1)):
        batch, width = shape[:2]
        padded = torch.zeros(torch.Size(shape).numel() + shift, dtype=dtype)[shift:].view(shape)
        for lengths_shift, token_num in (0, 16), (1, 1):
            lengths = torch.ones(batch + lengths_shift, dtype=lengths_dtype)[lengths_shift:]
            layouts = [{"lengths": lengths}, {"lengths": lengths, "padding_side": "left"}]
            layouts.append({"mask": torch.ones(batch, width, dtype=torch.bool)})
            for layout in layouts:
                ops.unpad(padded, **layout, token_num=token_num)
                ops.pad(padded.flatten(0, 1), **layout, width=width, value=token_num)
            if len(shape) == 2:
                ops.get_padding_offset(padded, lengths, token_num)


def test_calls_with_one_variant_share_tritons_specialisation(ops, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    kernel = importlib.import_module(f"{ops.__name__}._padding.kernels.move").move
    if not isinstance(kernel, JITFunction):  # it was imported for the interpreter
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
        monkeypatch.setenv("TRITON_INTERPRET", "1")  # binding imports Gluon, which checks that this has not changed
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))
    specialisations = {}

    def launch(kernel, programs, device, *, variant, **arguments):
        _, specialisation, _ = bind(**arguments)
        assert specialisations.setdefault(variant, specialisation) == specialisation

    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._runtime.driver"), "launch", launch)
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._runtime.dispatch"), "uses_triton", lambda _: True)
    make_calls(ops)
    assert len(specialisations) > 100
