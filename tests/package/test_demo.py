"""examples/generate.py, as a user runs it."""

import importlib
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import models

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "generate.py"
PROMPT = "w5 w9 w2 w40\nw7 w11"


@pytest.fixture
def demo(repo_id, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPT.parent)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--kernel", repo_id, *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.fixture
def files(tmp_path):
    """Arguments for a tiny model, whose words are w0, w1 and so on, and for a prompt in those words."""
    models.word_tokenizer().save_pretrained(tmp_path)
    models.tiny("llama", "cpu", max_position_embeddings=32).save_pretrained(tmp_path)
    (tmp_path / "prompt.txt").write_text(PROMPT)
    return "--model", tmp_path, "--prompt-file", tmp_path / "prompt.txt"


def test_a_model_and_prompt_of_ones_own(demo, files, ops):
    core = importlib.import_module(f"{ops.__name__}._attention")
    with mock.patch.object(core, "attend", wraps=core.attend) as attend:
        out, err = demo(*files, "--max-new-tokens", 3)
    assert attend.called and "layer 2 of 2" in err
    lines = dict(re.split(r": +", line, maxsplit=1) for line in out.splitlines())
    assert list(lines) == ["Back end", "Prompt", "Answer", "Prefill", "Decode", "KV cache", "KV saved", "Peak memory"]
    assert lines["Back end"].startswith("Triton on" if torch.cuda.is_available() else "PyTorch")
    assert lines["Prompt"].startswith("6 tokens")

    # Each word is eager attention's first choice, or so close that a GPU's bf16 may prefer it.
    ids = torch.tensor([int(word[1:]) for word in f"{PROMPT} {lines['Answer']}".split()])
    logits = models.tiny("llama", "cpu")(ids[None]).logits[0, 5:-1]
    assert len(logits) == 3 and (logits.amax(1) - logits[range(3), ids[6:]] < 0.3).all()


def test_a_prompt_saved_on_windows(demo, files):
    expected = demo(*files, "--max-new-tokens", 2).out.splitlines()[1:3]
    files[-1].write_text(PROMPT, encoding="utf-8-sig", newline="\r\n")
    assert demo(*files, "--max-new-tokens", 2).out.splitlines()[1:3] == expected


def test_sampling_flags(demo, files):
    def answer(*flags):
        return re.search(r"^Answer:.*", demo(*files, "--max-new-tokens", 6, *flags).out, re.MULTILINE)[0]

    greedy, hot = answer(), ("--temperature", 9, "--seed")
    assert greedy != answer(*hot, 1) == answer(*hot, 1) != answer(*hot, 2)
    assert greedy == answer(*hot, 1, "--top-k", 1) == answer(*hot, 1, "--top-p", 0) == answer(*hot, 1, "--min-p", 1)
    with pytest.raises(SystemExit, match="top_p must be from 0 to 1, got 9"):
        answer("--top-p", 9)


def test_offloading_keeps_the_answer(demo, files):
    plain, offloaded = (demo(*files, "--max-new-tokens", 4, *flags).out for flags in ([], ["--offload"]))
    assert re.search(r"^Answer:.*", plain, re.MULTILINE)[0] in offloaded
    assert "0 MiB with the model, 0 MiB of pages in host memory" in offloaded  # it pins what the text needs
    assert "KV saved:    none" in plain and "KV saved:    100%" in offloaded


def test_speculation_keeps_the_answer(demo, files):
    plain, drafted = (demo(*files, "--max-new-tokens", 20, *flags).out for flags in ([], ["--speculate"]))
    # In a GPU's bf16, a step of several tokens may break a near tie the other way.
    assert torch.cuda.is_available() or re.search(r"^Answer:.*", plain, re.MULTILINE)[0] in drafted
    steps, accepted, drafts = map(
        int, re.search(r"19 in (\d+) steps\nAccepted: +\d+%, (\d+) of (\d+)", drafted).groups()
    )
    assert steps + accepted == 19 and accepted < drafts and "Accepted" not in plain


def test_speculation_over_a_compressed_cache(demo, files):
    assert "Accepted:" in demo(*files, "--max-new-tokens", 8, "--speculate", "--budget", 8).out


def test_bad_speculation_flags(demo, capsys):
    with pytest.raises(SystemExit):
        demo("--speculate", 0)
    assert "error: --speculate" in capsys.readouterr().err


def test_compression_flags(demo, files):
    def answer(*flags):
        return re.search(r"^Answer:.*", demo(*files, "--max-new-tokens", 26, *flags).out, re.MULTILINE)[0]

    assert answer() == answer("--press", "knorm") != answer("--budget", 4)
    assert answer("--budget", 8, "--press", "knorm") != answer("--budget", 8, "--press", "streamingllm")


def test_a_prompt_that_is_too_long(demo, files):
    with pytest.raises(SystemExit, match="exceed the model's 32 positions"):
        demo(*files, "--max-new-tokens", 27)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_truncated_weights_are_named(demo, files, kept_bytes):
    weights = files[1] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    with pytest.raises(SystemExit, match="a .safetensors file is truncated or damaged"):
        demo(*files)


def test_a_missing_prompt_file(demo, tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo("--prompt-file", tmp_path / "absent.txt")
    assert "cannot read --prompt-file" in capsys.readouterr().err


def test_the_default_package_is_the_local_build(tmp_path, monkeypatch):
    script = tmp_path / "examples" / "package.py"
    script.parent.mkdir()
    script.write_bytes(SCRIPT.with_name(script.name).read_bytes())
    (tmp_path / "build.toml").write_text('[general.hub]\nrepo-id = "some/name"')
    monkeypatch.setenv("LOCAL_KERNELS", "")
    monkeypatch.setattr("kernels.get_kernel", lambda repo, **_: os.environ["LOCAL_KERNELS"])
    load_package = runpy.run_path(str(script))["load_package"]
    with pytest.raises(SystemExit, match="make build"):
        load_package(None)
    (tmp_path / "build").mkdir()
    assert load_package(None) == f"some/name={tmp_path.resolve() / 'build'}"


@pytest.mark.model
def test_the_real_model_finds_the_answer(demo):
    out, _ = demo("--model", models.real_model(), "--speculate")
    assert re.search(r"^Prompt: +1,\d\d\d tokens", out, re.MULTILINE)
    assert re.search(r"^Answer:.*Marmalade", out, re.MULTILINE)
    assert re.search(r"^Accepted: +[1-9]", out, re.MULTILINE)


def test_a_kv_format(demo, files):
    """The text is within one page, which the 4-bit format keeps exact."""
    plain, stored = (demo(*files, "--max-new-tokens", 4, *flags).out for flags in ([], ["--kv-format", "int4"]))
    assert re.search(r"^Answer:.*", plain, re.MULTILINE)[0] in stored and "by storing it as int4" in stored


def test_a_file_that_is_no_image(demo, files, capsys):
    with pytest.raises(SystemExit):
        demo("--image", files[-1])
    assert re.search("cannot read --image|--image needs Pillow", capsys.readouterr().err)


@pytest.mark.model
@pytest.mark.sweep
def test_the_real_model_sees_an_image(demo, tmp_path):
    pytest.importorskip("PIL.Image").new("RGB", (256, 16), "red").save(tmp_path / "red.png")
    (tmp_path / "prompt.txt").write_text("What colour is this?")
    name = models.real_model(models.REAL_IMAGE_MODEL)
    files = "--model", name, "--image", tmp_path / "red.png", "--prompt-file", tmp_path / "prompt.txt"
    out, _ = demo(*files, "--max-new-tokens", 8)
    assert re.search(r"^Answer:.*red", out, re.MULTILINE | re.IGNORECASE)
