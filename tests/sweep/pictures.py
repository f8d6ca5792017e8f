"""Makes prompts with random images for a tiny model, by trying the forms in which processors give them."""

import contextlib
import inspect

import torch

TYPE_IDS = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
COLUMN = 7  # of the image, in a row of text


def _size(config):
    size = getattr(config.vision_config, "image_size", 64)
    return size if isinstance(size, int) else size[0]


def squares(config):
    return {"pixel_values": torch.randn(2, 3, _size(config), _size(config))}


def squares_with_sizes(config):
    return squares(config) | {"image_sizes": torch.full((2, 2), _size(config))}


def tiles(config):
    """The second image is padded, so the image encoder has a mask."""
    pixels = squares(config)["pixel_values"][:, None]
    real = torch.ones_like(pixels[:, :, 0], dtype=torch.bool)
    real[1, :, :, pixels.shape[-1] // 2 :] = False
    return {"pixel_values": pixels, "pixel_attention_mask": real}


def overview_and_tile(config):
    size = _size(config)
    return {"pixel_values": torch.randn(2, 2, 3, size, size), "image_sizes": torch.full((2, 2), size)}


def patches_with_shapes(config):
    patches = torch.randn(2, 16, 3 * config.vision_config.patch_size**2)
    real = torch.ones(2, 16, dtype=torch.int32)
    return {"pixel_values": patches, "spatial_shapes": torch.tensor([[4, 4], [2, 8]]), "pixel_attention_mask": real}


def patches_on_grids(config):
    """The patches of two images of different shapes are packed into one row."""
    vision = config.vision_config
    width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    return {"pixel_values": torch.randn(32, width), "image_grid_thw": torch.tensor([[1, 4, 4], [1, 2, 8]])}


def square_patches_on_grids(config):
    size = config.vision_config.patch_size
    return patches_on_grids(config) | {"pixel_values": torch.randn(32, 3, size, size)}


def patches_with_positions(config):
    vision = config.vision_config
    side = 2 * vision.pooling_kernel_size
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(2, -1, -1)
    return {"pixel_values": torch.rand(2, side**2, 3 * vision.patch_size**2), "image_position_ids": positions}


def merged_patches_with_positions(config):
    vision = config.vision_config
    positions = torch.cartesian_prod(torch.arange(2), torch.arange(2)).expand(2, -1, -1)
    width = 3 * (vision.patch_size * vision.pooling_kernel_size) ** 2
    return {"pixel_values": torch.rand(2, 4, width), "image_position_ids": positions}


FORMS = (
    tiles,
    squares,
    squares_with_sizes,
    overview_and_tile,
    patches_with_shapes,
    patches_on_grids,
    square_patches_on_grids,
    patches_with_positions,
    merged_patches_with_positions,
)


def readable_prompt(model, ids, mask):
    """Arguments of the model, with an image in each of two rows. None if no form of image changes its logits."""
    accepted = inspect.signature(model.forward).parameters
    for form in FORMS:
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            images = form(model.config)
            if images.keys() <= accepted.keys():
                inputs = _prompt(model, ids, mask, images)
                logits, other = (model(**each).logits[:, -1] for each in (inputs, with_other_images(inputs)))
                model.generate(**inputs, max_new_tokens=2)
                if (logits - other).abs().max() > 0.02 * logits.std():
                    return inputs
    return None


def with_other_images(inputs):
    return inputs | {"pixel_values": 1 - inputs["pixel_values"].flip(-1)}


def _image_tokens(model, images):
    if model.config.model_type == "llama4":
        return model.vision_model(**images).last_hidden_state.shape[:-1].numel()
    encoded = model.base_model.get_image_features(**images, return_dict=True)
    features = getattr(encoded, "pooler_output", None)
    if features is None:  # all of Granite's enter at some layer
        _, features = encoded.deepstack_features[0]
    return sum(part.shape[:-1].numel() for part in features)


def _prompt(model, ids, mask, images):
    tokens = _image_tokens(model, images) // 2
    is_image = torch.zeros(2, ids.shape[1] + tokens, dtype=torch.bool)
    is_image[:, COLUMN : COLUMN + tokens] = True
    inputs = {
        "input_ids": torch.full(is_image.shape, model.config.image_token_id).masked_scatter(~is_image, ids),
        "attention_mask": torch.ones(is_image.shape, dtype=torch.int64).masked_scatter(~is_image, mask),
    }
    for name in TYPE_IDS:
        if name in inspect.signature(model.forward).parameters:
            inputs[name] = is_image.long()
    if model.config.model_type == "paligemma":  # type 0 is its prefix, which sees both ways
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return inputs | images
