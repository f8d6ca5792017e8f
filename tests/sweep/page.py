"""Writes and reads docs/models.md. `python page.py FOLDER` writes it from the rows that the sweep has left there."""

import re
import sys
from importlib import metadata
from pathlib import Path

PATH = Path(__file__).resolve().parents[2] / "docs" / "models.md"
INSTALLED = ".".join(metadata.version("transformers").split(".")[:2])
FEATURES = "register", "generate", "chunks", "drafts", "paged", "images", "offloaded", "compressed", "press"

# From the words of a refusal to the page's word for its cause. A refusal that is not here fails the sweep.
CAUSES = {
    "compute attention themselves|(does not attend|does not pass them) through transformers'": "own attention",
    "recurrent or convolutional|also keep a recurrent state|recurrent layers (keep|that need)": "recurrent state",
    "sparse attention over chosen|sparse or compressed attention": "sparse attention",
    "bias on each pair": "position bias",
    "has an encoder|cross-attention layers": "encoder",
    "share another layer's keys": "shared keys",
    "has chunked attention": "chunked attention",
    "not causal decoders|masks other than a causal one|compute with their attention mask|a mask of its own": "own mask",
    "window is in its cache and not in its mask": "own mask",
    "do not attend once each|do not each make one call|runs a layer more than once": "repeated layers",
    "takes no positions from position_ids|numbers its positions itself": "own positions",
    "does not support pixel_values|cannot run on text alone": "needs an image",
}

TEXT = """\
# Models

This page says which features work with each type of model in transformers {version}. Look up your model's
`model.config.model_type` in [the table](#the-table). Where a feature does not work, it raises `NotImplementedError`
with the cause and what to use instead.

## The columns

| Column | Feature |
|---|---|
| register | `attn_implementation=ops.hf.register()`: see [transformers](transformers.md) |
| generate | `custom_generate=ops.hf.generate`: see [the decoding loop](generate.md) |
| chunks | The same, with `prefill_chunk_size` |
| drafts | The same, with `assistant_model` |
| paged | `hf.PagedCache`, when it holds the start of the prompt: see [caches](caches.md) |
| images | [An image](families.md#images-and-video) in the prompt, with register, generate, chunks and paged |
| offloaded | `hf.OffloadedCache`: see [offloading](offload.md) |
| compressed | `hf.CompressedCache`: see [compression](compression.md) |
| press | `with ops.TOVAPress(0.5)(model):`, a press that needs the model's queries |

## The entries

| Entry | Meaning |
|---|---|
| yes | The results are those of eager attention, on padded and unpadded batches |
| no | It is refused, for a cause in the last column |
| with generate | The cache works in `hf.generate`, and is refused in transformers' own loop |
| with register | The cache works in transformers' own loop under `hf.register()`, and is refused in `hf.generate` |
| unpadded | It works on a batch without padding. Use `hf.CompressedCache` for a padded one |
| handed over | `hf.generate` warns, and runs transformers' own loop |
| no effect | The model runs as it would without the feature, since it has no layer that the feature acts on |
| (empty) | The model does not generate text or read images, or the test cannot make its inputs |

## The causes

Every model runs in transformers' own loop. Where its first column says yes, `hf.register()` speeds that loop up.

| Cause | The model | Instead |
|---|---|---|
| encoder | Has an encoder, or attends to one | Use `hf.register()` |
| needs an image | Does not run on text alone | Use prompt lookup for drafts |
| not tested | Has no tiny version that the test can build and run with eager attention | Compare with eager attention |
| own attention | Computes attention without transformers' attention interface, or has none | Use sdpa or eager |
| own mask | Is not causal, or builds or edits its attention mask itself | Use `hf.register()` |
| own positions | Does not take its positions from `position_ids` | Use `hf.register()` |
| position bias | Adds a bias to each pair of positions, as T5 and ALiBi do | Use sdpa or eager |
| recurrent state | Has recurrent layers whose state this feature cannot hold | Use a cache in `hf.generate` |
| repeated layers | Attends more than once in a layer, or runs a layer more than once | Use a cache that works |
| shared keys | Has layers that read another layer's keys and values | Use `hf.CompressedCache` with `hf.generate` |
| chunked attention | Attends within fixed chunks of the text | Use `hf.CompressedCache` with `hf.generate` |
| sparse attention | Chooses or compresses its keys, and has a cache of its own for that | Use sdpa or eager |

## How the table is made

`make models-page` writes this page, and `make test-sweep` fails if it is out of date. Both build a tiny random fp32
model of each type, and compare each feature with eager attention on the CPU. Outside the images column, image-text
models are given text alone where they allow it. The compressed cache has a budget that evicts nothing, and the press is
compared with a mask that hides the same keys.

Each tiny model follows its type's default config. A checkpoint whose config turns other kinds of layer on or off, such
as sliding windows or shared keys, can differ from its row. A row with words in brackets is for another class of the
type, such as BERT as an encoder, or for such a change to its config.

## The table

| Model type | {features} | Cause |
|---|---|---|---|---|---|---|---|---|---|---|
{rows}
"""


def cause_of(message):
    for words, cause in CAUSES.items():
        if re.search(words, message):
            return cause
    raise AssertionError(f"this refusal has no cause in page.CAUSES: {message}")


def row(label, cells):
    """`cells` has a word or a refusal for each feature that was tried. It is empty if the model cannot be built."""
    entries = []
    causes = set() if cells else {"not tested"}
    for feature in FEATURES:
        cell = cells.get(feature, "")
        if isinstance(cell, str):
            entries.append(cell)
        else:
            entries.append("no")
            causes.add(cause_of(cell.message))
    return "| " + " | ".join([f"`{label}`", *entries, ", ".join(sorted(causes))]) + " |"


def render(rows):
    return TEXT.format(version=INSTALLED, features=" | ".join(FEATURES), rows="\n".join(sorted(rows)))


def version():
    """Of the transformers that the page is about."""
    return re.search(r"in transformers (\d+\.\d+)", PATH.read_text("utf-8"))[1]


def rows():
    """By label."""
    return {match[1]: match[0] for match in re.finditer(r"^\| `(.*?)` \|.*", PATH.read_text("utf-8"), re.MULTILINE)}


if __name__ == "__main__":
    PATH.write_text(render(file.read_text("utf-8") for file in Path(sys.argv[1]).iterdir()), "utf-8")
