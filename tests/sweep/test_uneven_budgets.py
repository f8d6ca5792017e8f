"""On each kind of model, the ways to keep uneven budgets agree with each other, or are refused."""

import contextlib

import cells
import pictures
import pytest
import tiny
import torch

from models import CACHE, word_tokenizer

TYPES = tiny.model_types()
LABELS = [
    *"llama qwen3 qwen3_moe phi phi3 gpt2 gpt_neox olmo2 cohere glm4 smollm3 granite opt".split(),
    *"mistral gemma2 gpt_oss llama4_text gemma4_text deepseek_v3 lfm2 qwen3_next nemotron_h falcon_h1".split(),
    *"llava smolvlm gemma3 qwen2_5_vl qwen3_vl".split(),
]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:no layer of")
@pytest.mark.parametrize("label", LABELS)
def test_blocks_and_the_cache_agree(ops, label):
    try:
        trial = cells.Trial(ops, *TYPES[label])
    except cells.Unbuildable as error:
        pytest.skip(f"{label} has no tiny reference: {error}")
    model = trial.model

    def in_block(press, **inputs):
        with press(model):
            return torch.stack(trial.generate(model, cells.UNPADDED, **inputs).logits)

    def in_cache(press, **inputs):
        options = {"custom_generate": ops.hf.generate, CACHE: ops.hf.CompressedCache(model.config, press=press)}
        return torch.stack(trial.generate(model, cells.UNPADDED, **options, **inputs).logits)

    def assert_agree(*ways, **inputs):
        results = []
        for way, press in ways:
            with contextlib.suppress(NotImplementedError):
                results.append(way(press, **inputs))
        for result in results[1:]:
            cells.assert_close(result, results[0])

    class ReadsInputs(ops.TOVAPress):
        """A class of the user's own is given the hidden states, so the cache runs every module as it is."""

    even = ops.TOVAPress(0.5)
    by_layer = ops.PerLayerCompressionPress(even, [0.5] * model.config.get_text_config(decoder=True).num_hidden_layers)
    assert_agree((in_block, even), (in_block, by_layer), (in_cache, even), (in_cache, ReadsInputs(0.5)))
    if trial.kind == "image-text" and (images := pictures.readable_prompt(model, cells.IDS, cells.UNPADDED)):
        adaptive = ops.AdaKVPress(ops.KeyDiffPress(0.5))
        assert_agree((in_block, adaptive), (in_cache, adaptive), **images)
    if getattr(model.config.get_text_config(decoder=True), "kv_lora_rank", None):
        return  # a block has latents, which all heads share, where the cache has heads
    for press in (
        ops.CriticalAdaKVPress(ops.SnapKVPress(0.5, 2, 3)),
        ops.KeyRerotationPress(even),
        ops.KVzipPress(0.5, n_sink=1, tokenizer=word_tokenizer()),
    ):
        assert_agree((in_block, press), (in_cache, press))
