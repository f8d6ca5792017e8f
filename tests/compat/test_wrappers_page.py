"""The benchmark of the batch wrappers, on tiny batches on the CPU."""

import sys
from pathlib import Path

import pytest
from torch.overrides import TorchFunctionMode


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


@pytest.mark.parametrize("has_peer", [False, True])
def test_the_page_has_every_row_with_or_without_the_peer(ops, monkeypatch, has_peer):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])
    from benchmarks import timing
    from benchmarks.attention import wrappers

    tiny = {
        name: shape._replace(sequences=[(20, shape.sequences[0][1] % 5)] * 2) for name, shape in wrappers.PAGED.items()
    }
    monkeypatch.setattr(wrappers, "PAGED", tiny)
    monkeypatch.setattr(wrappers, "WORKSPACE_BYTES", 16)
    monkeypatch.setattr(timing, "wall", lambda calls, _: dict(zip(calls, [1.0, 3.0], strict=False)))
    monkeypatch.setitem(sys.modules, "flashinfer", ops.compat.flashinfer if has_peer else None)
    with OnTheCpu():
        page = wrappers.wrappers(ops)
    assert page.count("| 1,000 | 3,000 | **3.00** |" if has_peer else "| 1,000 |  |  |") == 2 * len(wrappers.ROWS)
    assert ("FlashInfer has no time: ModuleNotFoundError" in page) != has_peer
