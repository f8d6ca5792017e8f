"""Under `hf.register()`, image-text models read images as they do with eager attention."""

import inspect

import cells
import pytest
import tiny
import torch

IMAGE_TOKEN = tiny.VOCABULARY - 1
GRID = 4  # patches along each side of a tiny model's image


def square_images(config):
    size = config.vision_config.image_size
    return {"pixel_values": torch.randn(2, 3, size, size)}


def llava(config):
    return square_images(config), GRID**2


def gemma3(config):
    """An image's tokens see each other in both directions."""
    return square_images(config), config.mm_tokens_per_image


def paligemma(config):
    """The whole prefix is bidirectional."""
    return square_images(config), GRID**2


def idefics3(config):
    """The second image is padded, so the image encoder has a mask."""
    pixels = square_images(config)["pixel_values"][:, None]
    real = torch.ones_like(pixels[:, :, 0], dtype=torch.bool)
    real[1, :, :, pixels.shape[-1] // 2 :] = False
    return {"pixel_values": pixels, "pixel_attention_mask": real}, (GRID // config.scale_factor) ** 2


def qwen(config):
    """The patches of two images of different shapes are packed into one row."""
    vision = config.vision_config
    grids = torch.tensor([[1, 4, 4], [1, 2, 8]])
    patches = torch.randn(32, 3 * vision.temporal_patch_size * vision.patch_size**2)
    return {"pixel_values": patches, "image_grid_thw": grids}, 16 // vision.spatial_merge_size**2


FAMILIES = {
    "llava": llava,
    "gemma3": gemma3,
    "paligemma": paligemma,
    "idefics3": idefics3,
    "qwen2_vl": qwen,
    "qwen2_5_vl": qwen,
    "qwen3_vl": qwen,
}


def prompt_with_images(name, model):
    """Each row has text, one image and more text. The second row is padded."""
    torch.manual_seed(0)
    images, tokens = FAMILIES[name](model.config)
    ids = torch.cat([cells.IDS[:, :7], torch.full((2, tokens), IMAGE_TOKEN), cells.IDS[:, 7:]], 1)
    mask = torch.nn.functional.pad(cells.PADDED, (0, tokens), value=1)
    inputs = {"input_ids": ids, "attention_mask": mask, **images}
    for argument in "token_type_ids", "mm_token_type_ids":
        if argument in inspect.signature(model.forward).parameters:
            inputs[argument] = (ids == IMAGE_TOKEN).long()
    if name == "paligemma":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    return inputs


def logits(model, inputs):
    """At the prompt's real tokens, and at the new ones."""
    in_prompt = model(**inputs).logits[inputs["attention_mask"].bool()]
    return torch.cat([in_prompt, *model.generate(**inputs, **cells.GREEDY).logits])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_batch_with_images(ops, name):
    eager = tiny.build(name, "image-text")
    inputs = prompt_with_images(name, eager)
    expected = logits(eager, inputs)
    other_images = inputs | {"pixel_values": -inputs["pixel_values"]}
    assert not torch.allclose(logits(eager, other_images), expected, atol=0.1 * float(expected.std()))

    model = tiny.build(name, "image-text", attention=ops.hf.register())
    with cells.watching_attention(ops.hf.register()) as attend:
        cells.assert_close(logits(model, inputs), expected)
    callers = {type(call.args[0].config) for call in attend.call_args_list}
    assert callers == {type(model.config.vision_config), type(model.config.text_config)}


def test_an_image_encoder_with_its_own_attention_keeps_it(ops):
    with pytest.warns(UserWarning, match="SamVisionModel computes attention itself"):
        model = tiny.build("deepseek_vl_hybrid", "image-text", attention=ops.hf.register())
    assert model.config.high_res_vision_config._attn_implementation == "sdpa"
    assert model.config.text_config._attn_implementation == ops.hf.register()
