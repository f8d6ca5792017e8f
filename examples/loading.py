"""How the examples get a model."""

import argparse
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, LlamaModel

# The keyword for a cache, which transformers renamed in 5.24.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_parser(description: str | None, max_new_tokens: int = 48) -> argparse.ArgumentParser:
    """With the flags that all the examples share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=TEXT_MODEL, help="a Hub name or a folder")
    parser.add_argument(
        "--max-new-tokens", type=_token_count, default=max_new_tokens, help="the longest answer (default: %(default)s)"
    )
    parser.add_argument("--kernel", help="a published copy of the package to trust and run (default: the local build)")
    return parser


def _token_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text}")
    return int(text)


def read_text(parser: argparse.ArgumentParser, flag: str, path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {flag}: {error}")
    if not text.strip():
        parser.error(f"{flag} {path} is empty")
    return text


def read_image(parser: argparse.ArgumentParser, flag: str, path: Path) -> Any:
    try:
        from PIL import Image, ImageOps

        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except ImportError:
        parser.error(f"{flag} needs Pillow: pip install pillow")
    except OSError as error:
        parser.error(f"cannot read {flag}: {error}")


def load_model(name: str, for_images: bool = False) -> tuple[Any, Any]:
    """The model and its tokenizer or processor: in bf16 on a GPU if there is one, and else in fp32 on the CPU."""
    print(f"Loading {name}", file=sys.stderr)
    has_gpu = torch.cuda.is_available()
    tokenizer_class: Any = AutoProcessor if for_images else AutoTokenizer
    model_class: Any = AutoModelForImageTextToText if for_images else AutoModelForCausalLM
    try:
        tokenizer = tokenizer_class.from_pretrained(name)
        model = model_class.from_pretrained(name, dtype=torch.bfloat16 if has_gpu else torch.float32)
    except SafetensorError as error:
        sys.exit(f"Cannot load --model {name}: a .safetensors file is truncated or damaged. Fetch it again ({error})")
    except (ImportError, OSError, ValueError) as error:  # some processors need a library of their own
        sys.exit(f"Cannot load --model {name}: {error}")
    return model.to("cuda" if has_gpu else "cpu"), tokenizer


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """The token ids after which the model answers. Without a chat template, the messages are simply joined."""
    if tokenizer.chat_template is None:
        return tokenizer("\n".join(message["content"] for message in messages)).input_ids
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


def encode(tokenizer: Any, prompt: str) -> list[int]:
    return encode_chat(tokenizer, [{"role": "user", "content": prompt}])


def encode_with_images(processor: Any, prompt: str, images: list[Any]) -> Any:
    """The model's arguments, as tensors."""
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)
