"""`cache.save` and `hf.load_cache`."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import models
from generation import batch_of, run, text
from models import CACHE

BEST = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = "PagedCache", "OffloadedCache", "CompressedCache"
ROWS = [text(150), text(141, seed=1)]
RELEASED = Path(__file__).with_name("saved_caches")


def make_cache(ops, kind, config):
    if kind == "CompressedCache":
        return ops.hf.CompressedCache(config, 24, ops.SnapKVPress(window_size=2), chunk_size=10, adaptive=True)
    return getattr(ops.hf, kind)(config, budget=2**24 if kind == "PagedCache" else 2**15)


def filled(ops, kind, model, rows=ROWS):
    cache = make_cache(ops, kind, model.config)
    run(ops, model, batch_of(rows, model.device), max_new_tokens=1, **{CACHE: cache})
    return cache


def continued(ops, model, cache, rows=ROWS):
    inputs = batch_of([row + text(15, seed=2) for row in rows], model.device)
    return torch.stack(run(ops, model, inputs, max_new_tokens=4, output_logits=True, **{CACHE: cache}).logits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_loaded_cache_continues_like_the_original(ops, kind, family, tmp_path, passes):
    model = models.tiny(family, BEST)
    cache = filled(ops, kind, model)
    cache.save(tmp_path / "notes é.safetensors")
    loaded = ops.hf.load_cache(str(tmp_path / "notes é.safetensors"), model.config)
    assert type(loaded) is type(cache) and len(list(tmp_path.iterdir())) == 1
    expected = continued(ops, model, cache)
    passes.clear()
    torch.testing.assert_close(continued(ops, models.tiny(family, BEST), loaded), expected, rtol=1e-4, atol=1e-4)
    assert passes[0] == [15, 15]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_little_more_than_its_keys_and_values(ops, kind, tmp_path):
    model = models.tiny("llama", "cpu", head_dim=128)
    cache = filled(ops, kind, model, [text(154)])
    cache.save(tmp_path / "cache")
    tokens = 24 if kind == "CompressedCache" else 154
    queries = 2 * 2 * 4 * 128 * 4 if kind == "CompressedCache" else 0  # the press's window, which it needs too
    assert 1 <= ((tmp_path / "cache").stat().st_size - queries) / (tokens * 2 * 2 * 2 * 128 * 4) <= 1.05


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_cache(ops, kind, tmp_path):
    model = models.tiny("llama", "cpu")
    make_cache(ops, kind, model.config).save(tmp_path / "cache")
    loaded = ops.hf.load_cache(tmp_path / "cache", model.config)
    assert torch.equal(continued(ops, model, loaded), continued(ops, model, make_cache(ops, kind, model.config)))


def test_bad_files_are_refused_by_name(ops, tmp_path):
    model = models.tiny("llama", "cpu")
    path = tmp_path / "cache"
    filled(ops, "PagedCache", model).save(path)
    whole = path.read_bytes()
    with pytest.raises(ValueError, match="another model shape: its kv_heads is 2, and this config's is 4"):
        ops.hf.load_cache(path, models.tiny("llama", "cpu", num_key_value_heads=4).config)
    for size in 0, 5, 200, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cache is truncated"):
            ops.hf.load_cache(path, model.config)
    path.write_bytes(whole[:-4096] + bytes(4096))  # as a download leaves it, if it reserves the space first
    with pytest.raises(ValueError, match="cache is damaged"):
        ops.hf.load_cache(path, model.config)
    for metadata, message in (None, "not a cache that infer-ops"), ({"version": 99}, "format version 99"):
        safetensors.torch.save_file({}, path, metadata and {"infer-ops cache": json.dumps(metadata)})
        with pytest.raises(ValueError, match=message):
            ops.hf.load_cache(path, model.config)
    with pytest.raises(FileNotFoundError, match="missing"):
        ops.hf.load_cache(tmp_path / "missing", model.config)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        ops.hf.PagedCache(model.config).save(tmp_path / "missing" / "cache")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        ops.hf.PagedCache(model.config).save(tmp_path)


def test_a_link_in_the_home_folder_to_a_long_name(ops, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = models.tiny("llama", "cpu").config
    (tmp_path / "link").symlink_to("x" * 255)
    ops.hf.PagedCache(config, budget=7).save("~/link")
    assert (tmp_path / "link").is_symlink()
    assert ops.hf.load_cache("~/" + "x" * 255, config).budget == 7


def test_a_pipe_is_not_replaced(ops, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="it is a pipe or a device"):
        ops.hf.PagedCache(models.tiny("llama", "cpu").config).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_file_has_the_usual_permissions_or_those_of_the_one_that_it_replaces(ops, tmp_path):
    cache = ops.hf.PagedCache(models.tiny("llama", "cpu").config)
    path = tmp_path / "cache"
    (tmp_path / "usual").touch()
    cache.save(path)
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o640)
    chosen = path.stat().st_mode
    cache.save(path)
    assert path.stat().st_mode == chosen


def test_saving_from_inside_a_call_raises_and_does_not_hang(ops, tmp_path):
    model = models.tiny("llama", "cpu")
    cache = ops.hf.PagedCache(model.config)
    options = {"max_new_tokens": 2, "stopping_criteria": [lambda *_: cache.save(tmp_path / "cache")], CACHE: cache}
    with pytest.raises(RuntimeError, match="in use until generate returns"):
        run(ops, model, batch_of([text(5)]), **options)
    cache.save(tmp_path / "cache")


def test_a_failed_save_leaves_the_earlier_file(ops, tmp_path, monkeypatch):
    def fail_midway(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    (tmp_path / "cache").write_bytes(b"earlier")
    monkeypatch.setattr(safetensors.torch, "save_file", fail_midway)
    with pytest.raises(OSError, match="no space left"):
        filled(ops, "OffloadedCache", models.tiny("llama", "cpu")).save(tmp_path / "cache")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["weights", "autocast"])
def test_keys_from_other_weights_or_of_another_dtype_are_not_used(ops, kind, change, tmp_path):
    model = models.tiny("llama", "cpu")
    rows = [text(12)]
    with torch.autocast("cpu", enabled=change == "autocast"):
        filled(ops, kind, model, rows).save(tmp_path / "cache")
    if change == "weights":
        model.model.layers[0].self_attn.k_proj.weight.data.neg_()
    with pytest.warns(UserWarning, match="other weights, adapters or another dtype"):
        logits = continued(ops, model, ops.hf.load_cache(tmp_path / "cache", model.config), rows)
    assert torch.equal(logits, continued(ops, model, make_cache(ops, kind, model.config), rows))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("error:this .*Cache was")
def test_a_cache_that_stays_under_autocast_is_used(ops, kind, passes):
    model = models.tiny("gemma2", "cpu")
    rows = [text(12)]
    with torch.autocast("cpu"):
        continued(ops, model, filled(ops, kind, model, rows), rows)
    assert passes[:2] == [[12], [15]]


def test_a_press_of_the_callers_own_must_be_given_again(ops, tmp_path):
    class OwnPress(ops.KnormPress):
        pass

    config = models.tiny("llama", "cpu").config
    ops.hf.CompressedCache(config, 24, OwnPress()).save(tmp_path / "cache")
    with pytest.raises(ValueError, match="OwnPress: pass one as press="):
        ops.hf.load_cache(tmp_path / "cache", config)
    assert isinstance(ops.hf.load_cache(tmp_path / "cache", config, press=OwnPress()), ops.hf.CompressedCache)


def released_model(family="gemma2", tokens=40):
    """Its weights and its prompt come from formulas, so that they are the same under any release of torch."""
    model = models.tiny(family, "cpu", head_dim=8)
    for number, weight in enumerate(model.parameters()):
        weight.copy_((torch.arange(weight.numel()) ** 2 * (2 * number + 3) % 101 - 50).view_as(weight) / 128)
    return model, [[1 + index**2 % 61 for index in range(tokens)]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("error:this PagedCache was saved")
def test_files_of_format_version_1_still_open(ops, kind, passes):
    """Never write these files again: they stand for those that users have kept."""
    model, rows = released_model()
    logits = continued(ops, model, ops.hf.load_cache(RELEASED / f"{kind}-1.safetensors", model.config), rows)
    assert passes[0] == [15]
    torch.testing.assert_close(
        logits, continued(ops, model, make_cache(ops, kind, model.config), rows), rtol=1e-4, atol=1e-4
    )


VERSION_2 = {
    "PagedCache-2-fp8": ("gemma2", {"kv_format": "fp8"}),
    "PagedCache-2-int4": ("gemma2", {"kv_format": "int4"}),
    "PagedCache-2-hybrid": ("lfm2", {}),
    "OffloadedCache-2-fp8": ("gemma2", {"kv_format": "fp8"}),  # with a checksum, and a digest of the weights
    "OffloadedCache-2-int4": ("gemma2", {"kv_format": "int4"}),
    "OffloadedCache-2-hybrid": ("lfm2", {}),
    "CompressedCache-2-budget": ("gemma2", {"budget": 24, "chunk_size": 10, "kv_format": "fp8"}),
    "CompressedCache-2-prompt": ("gemma2", {"kv_format": "int4"}),
    "CompressedCache-2-latents": ("deepseek_v3", {}),
}


def like_version_2(ops, name):
    """The model, the prompt and a cache in the state that the file of that name was saved in."""
    family, options = VERSION_2[name]
    model, rows = released_model(family, 150)
    if name.startswith("CompressedCache"):
        scorer = ops.KeyDiffPress(0.1) if family == "deepseek_v3" else ops.SnapKVPress(0.1, 2)
        options = options | {"press": ops.AdaKVPress(scorer, 0.5)}
    cache = getattr(ops.hf, name.partition("-")[0])(model.config, **options)
    run(ops, model, batch_of(rows), max_new_tokens=1, **{CACHE: cache})
    return model, rows, cache


@pytest.mark.parametrize("name", VERSION_2)
@pytest.mark.filterwarnings("error:this .*Cache was")
def test_files_of_format_version_2_still_open(ops, name, passes):
    """Never write these files again either. Another CPU may round a few quantised numbers the other way."""
    model, rows, cache = like_version_2(ops, name)
    loaded = ops.hf.load_cache(RELEASED / f"{name}.safetensors", model.config)
    passes.clear()
    logits = continued(ops, model, loaded, rows)
    assert passes[0][0] <= 165 - 128 and loaded.kv_format == cache.kv_format
    expected = continued(ops, model, cache, rows)
    assert (logits - expected).norm() < 0.01 * expected.norm()
