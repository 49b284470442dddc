"""Config values for tiny models that `shrinking.py` cannot work out, by `model_type`.

Some default configs are incomplete, some have settings that must fit each other, and some would lose a kind
of layer that the family's released models have.
"""


def mrope(*sections, **others):
    """Multimodal RoPE splits half a head's width among time, height and width."""
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections), **others}


WIDE_TOWER = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
DBRX_EXPERTS = {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2}
HALVES = ["sliding_attention", "full_attention"]
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": HALVES * 2, "num_kv_shared_layers": 2}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_head_dim": 32,
}
QWEN_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
WITH_MROPE = [
    "cosmos3_edge_text",
    "glm4v_text",
    "glm_ocr_text",
    "hunyuan_vl_text",
    "paddleocr_vl_text",
    "qwen2_5_omni_text",
    "qwen2_5_vl_text",
    "qwen2_vl_text",
]

SETTINGS = {name: {"rope_parameters": mrope(2, 3, 3)} for name in WITH_MROPE} | {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 299}},
    "cohere_compass_text": {
        "layer_types": HALVES,
        "rope_parameters": {"sliding_attention": mrope(3, 3, 2), "full_attention": None},
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": DBRX_EXPERTS,
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "n_group": 1, "topk_group": 1},
    "diffusion_gemma_text": GEMMA_EXPERTS | {"global_head_dim": 16},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}},
    "emu3": {"vocabulary_map": {"<image>": 299, "<|extra_200|>": 298}},
    "ernie4_5_vl_moe_text": {"rope_parameters": mrope(3, 3, 2), "moe_intermediate_size": [48, 16]},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": SHARED_KEYS | {"intermediate_size": 48, "activation_sparsity_pattern": [0.9] * 4},
    "gemma4_text": SHARED_KEYS | GEMMA_EXPERTS | {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "glm4v_moe_text": {"rope_parameters": mrope(2, 1, 1, partial_rotary_factor=0.5)},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "vision_config": WIDE_TOWER,
    },
    "flint": {"mlp_only_layers": [0]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hy_v4_vl_text": {"rope_parameters": mrope(2, 1, 1)},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "mlp_only_layers": [0],
        "index_topk": 2048,
        "index_num_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "qwen4_exp_text": QWEN_INDEXER | {"indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "step3p5": {"sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
}
