"""The fused ops' definitions in float64, and how near a result must come to them."""

import math

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
}


def randn(*shape, like, scale=1.0):
    """`like` is a device and a dtype. The values are the same on every device."""
    device, dtype = like
    return (torch.randn(shape) * scale).to(device, dtype)


def rms_norm(x, weight, eps=1e-6, zero_centered=False):
    x = x.double()
    gain = weight.double() + zero_centered
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gain


def linear(x, weight, bias=None):
    result = x.double() @ weight.double().T
    return result if bias is None else result + bias.double()


def assert_near(result, expected, dtype, roundings=1):
    """Each rounding may be off by a unit in the last place of the largest value: the interpreter truncates bf16."""
    assert result.dtype == dtype
    assert result.shape == expected.shape
    unit = max(torch.finfo(dtype).eps, 2e-6)
    error = (result.double() - expected).abs().max()
    assert error <= roundings * unit * expected.abs().max()
