"""What `hf.generate` returns with `return_dict_in_generate=True`."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from transformers.generation import GenerateDecoderOnlyOutput


class Counts(NamedTuple):
    steps: int  # forward passes of the model after the prompt
    replays: int  # those of them that were replays of a CUDA graph
    drafted: int  # draft tokens that were put to the model, over all rows
    accepted: int  # those of them that were kept
    kv_bytes: int  # of keys and values that the call needed on the model's device, the assistant's included


class Stats(Counts):
    """`fused` is not among its items, since callers unpack those five."""

    fused: Mapping[str, str] = MappingProxyType({})  # the kind of each fusion, by the name of the module it replaced


@dataclass
class Output(GenerateDecoderOnlyOutput):
    """`stats` is not among its items, since transformers' pipelines take every item for a batch of tensors."""

    @property
    def stats(self) -> Stats | None:
        return vars(self).get("_stats")

    def with_stats(self, stats: Stats) -> "Output":
        vars(self)["_stats"] = stats
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.stats if key == "stats" else super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return key == "stats" or super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self.stats if key == "stats" else super().get(key, default)
