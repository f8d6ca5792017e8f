"""A call that compiles kernels for long says so."""

import importlib

import pytest

import models
from generation import engine, prompts, run


class Compiled:
    pass


@pytest.fixture
def compiling(ops, monkeypatch):
    """Each step seems to start one kernel for the first time, and one that it has started before."""
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    runner = engine(ops, "runner").Runner
    run_step = runner.run
    kernels = [Compiled()]

    def compile_and_run(*arguments):
        kernels.append(Compiled())
        for compiled in kernels[0], kernels[-1]:
            driver._launch_through_triton({(1,): lambda compiled=compiled, **_: compiled}, 1, {})
        return run_step(*arguments)

    monkeypatch.setattr(runner, "run", compile_and_run)
    return importlib.import_module(f"{ops.__name__}.hf._generate.progress")


@pytest.mark.parametrize(
    ("quiet_seconds", "has_bars", "is_shown"), [(0, True, True), (1e6, True, False), (0, False, False)]
)
def test_progress(ops, compiling, monkeypatch, capsys, quiet_seconds, has_bars, is_shown):
    monkeypatch.setattr(compiling, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(models.transformers.utils.logging, "is_progress_bar_enabled", lambda: has_bars)
    run(ops, models.tiny("llama", "cpu"), prompts(), max_new_tokens=3)
    assert ("Compiling GPU kernels" in capsys.readouterr().err) == is_shown
