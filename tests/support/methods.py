"""Small models for each method of training."""

from tests.support.jobs import SMALL

TEXT = {**SMALL, "num_key_value_heads": 2}
LLAMA = {"config": {"model_type": "llama", **TEXT, "intermediate_size": 128}}
LORA = {**LLAMA, "lora": {"rank": 4}}
NF4, INT8 = ({**LORA, "quantization": kind} for kind in ("nf4", "int8"))
OFT = {**LLAMA, "oft": {"block_size": 16}}
QAT = {"config": LLAMA["config"] | {"tie_word_embeddings": True}, "qat": {"scheme": "int8_int4"}}
EVERY_OTHER_BLOCK = {"config": LLAMA["config"] | {"num_hidden_layers": 4}, "train_only": {"at": "intervals"}}
DPO = {"task": "dpo"}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
QWEN_VL = {
    "model_type": "qwen3_vl",
    "text_config": {**TEXT, "head_dim": 16, "rope_parameters": _ROPE},
    "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    | {"patch_size": 4, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
    **{"image_token_id": 299, "video_token_id": 298, "vision_start_token_id": 297, "vision_end_token_id": 296},
}
LLAVA = {
    "model_type": "llava",
    "text_config": LLAMA["config"],
    "vision_config": {"model_type": "clip_vision_model", **_TOWER, "image_size": 16, "patch_size": 8},
    "image_token_index": 299,
}
GEMMA = {
    "model_type": "gemma3",
    "text_config": {**TEXT, "head_dim": 16},
    "vision_config": {**_TOWER, "image_size": 16, "patch_size": 4, "vision_use_head": False},
    **{"mm_tokens_per_image": 4, "image_token_index": 299, "boi_token_index": 298, "eoi_token_index": 297},
}
IMAGES = {"images": {"per_sample": 2, "size": 16}}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS = {
    "qwen3_moe": {"model_type": "qwen3_moe", **TEXT, **_ROUTED, "num_experts": 4},
    "gpt_oss": {"model_type": "gpt_oss", **TEXT, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "deepseek_v3": {"model_type": "deepseek_v3", **SMALL, **_ROUTED, "num_key_value_heads": 4, "n_routed_experts": 4}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "quantization_config": {"quant_method": "fp8"}},
}
