"""Hands vLLM's attention layers to whatever the forward context's metadata names."""

from vllm.v1.attention.backend import AttentionBackend, AttentionImpl


class Impl(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *_args, **_kwargs):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_scales):
        attn_metadata(query, key, value, output, layer.layer_name)
        return output


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False  # As with FlashAttention, the graph then has a second op to cut at.

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Impl
