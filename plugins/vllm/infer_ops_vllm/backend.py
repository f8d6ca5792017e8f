"""The three classes that vLLM wants of a back end: what it supports, what it reads from a step, and a layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from .calls import MAX_HEAD_DIM, UNSCALED, Layer, Scales, Step, used_columns

if hasattr(AttentionBackend, "get_kv_cache_shape"):
    raise ImportError("infer-ops' attention back end needs vLLM 0.35 or later. This one lays its cache out otherwise")

PLAIN_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"infer-ops does not support {what}. Choose another --attention-backend")


class InferOpsBackend(AttentionBackend):
    """vLLM refuses, by name, each feature that is not declared here."""

    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes = ["auto", *PLAIN_CACHES, *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["InferOpsImpl"]:
        return InferOpsImpl

    @staticmethod
    def get_builder_cls() -> type["InferOpsBuilder"]:
        return InferOpsBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works. But vLLM derives the page sizes of hybrid models from this one, and odd ones are slow.
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= MAX_HEAD_DIM

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class InferOpsBuilder(AttentionMetadataBuilder[Step]):
    """Serves the layers that have one kind of cache. It launches nothing and owns no buffer."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.kernel_config.enable_jit_warmup:
            self._warm_up()

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise refusal("a batch in which only some requests are causal")
        # For a graph, vLLM gives the model's limit as max_seq_len.
        table = used_columns(
            common.block_table_tensor, self.kv_cache_spec.block_size, common.max_query_len, common.max_seq_len
        )
        has_spans = common.mm_req_doc_ranges is not None and any(common.mm_req_doc_ranges.values())
        return Step(common.query_start_loc, common.seq_lens, table, common.causal, has_spans)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds only views of the buffers that the drafter has just advanced."""

    def _warm_up(self) -> None:
        spec = self.kv_cache_spec
        modules = self.vllm_config.compilation_config.static_forward_context
        one_of_each_kind = {modules[name].impl.layer.kind: modules[name] for name in self.layer_names}
        for module in one_of_each_kind.values():
            scales = module.impl.scales(module)
            module.impl.layer.warm_up(spec.head_size_v, spec.block_size, module.dtype, self.device, scales)


class InferOpsImpl(AttentionImpl[Step]):
    """Checks its options itself as well, since some models choose a back end without asking what it supports."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **other_options: Any,
    ) -> None:
        config = get_current_vllm_config()
        if attn_type != AttentionType.DECODER:
            raise refusal(f"{attn_type} attention")
        if unknown := [name for name, value in other_options.items() if value is not None]:
            raise refusal(f"the attention option {', '.join(unknown)}")
        if config.model_config is not None and config.model_config.rswa_window is not None:
            raise refusal("reference sliding-window attention (R-SWA)")

        # vLLM reads these.
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype

        self.layer = Layer(
            heads=num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=head_size,
            scale=self.scale,
            window=sliding_window,
            softcap=logits_soft_cap or None,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            fp8=_fp8_format(kv_cache_dtype),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        self._modules = config.compilation_config.static_forward_context

    def scales(self, layer: Any) -> Scales:
        """Those of the layer that wrote the cache, which is an earlier one if KV is shared."""
        if self.layer.fp8 is None:
            return UNSCALED
        while layer.kv_sharing_target_layer_name is not None:
            layer = self._modules[layer.kv_sharing_target_layer_name]
        return Scales(layer._k_scale, layer._v_scale)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self.layer.write(key, value, kv_cache, slot_mapping, self.scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise refusal("a quantised attention output")
        if attn_metadata is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        if attn_metadata.has_bidirectional_spans and layer.use_mm_prefix:
            raise refusal("bidirectional attention among an image's tokens")
        self.layer.attend(query, kv_cache, attn_metadata, output, self.scales(layer))
        return output


def _fp8_format(kv_cache_dtype: str) -> torch.dtype | None:
    """None for a cache in the model's own dtype, which is torch's default while vLLM builds the model."""
    if kv_cache_dtype == "fp8_e5m2":
        return torch.float8_e5m2
    if kv_cache_dtype in FP8_CACHES:
        return current_platform.fp8_dtype()
    dtype = torch.get_default_dtype()
    if kv_cache_dtype == "auto" or PLAIN_CACHES.get(kv_cache_dtype) == dtype:
        return None
    raise refusal(f"--kv-cache-dtype {kv_cache_dtype} with a {dtype} model")
