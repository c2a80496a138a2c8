"""Small versions of many architectures, against eager. It takes minutes, so pytest runs it only when it is named."""

import copy

import pytest
import timm
import torch
import transformers
from torch.utils import _pytree as pytree

import cupola

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = 101


def text(length=13):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, -4:] = 0
    ids = torch.randint(3, WORDS, (2, length))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def hugging_face(name, **settings):
    model = getattr(transformers, name)
    return model(model.config_class(**settings))


def decoder(name, **settings):
    return hugging_face(name, vocab_size=WORDS, use_cache=False, pad_token_id=0, **SMALL, **settings), text()


def from_timm(name, size=32, **settings):
    return timm.create_model(name, num_classes=7, **settings), {"x": torch.randn(4, 3, size, size)}


def whisper():
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    both = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sides.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    sizes = {"vocab_size": WORDS, "d_model": 32, "num_mel_bins": 10, "max_source_positions": 15}
    model = hugging_face("WhisperForConditionalGeneration", use_cache=False, **sizes, **both, **tokens)
    return model, {"input_features": torch.randn(2, 10, 30), "labels": text()["labels"]}


def wav2vec2():
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
    model = hugging_face("Wav2Vec2ForCTC", vocab_size=12, mask_time_prob=0.0, layerdrop=0.0, **SMALL, **convolutions)
    return model, {"input_values": torch.randn(2, 400), "labels": torch.randint(1, 12, (2, 5))}


def clip():
    words = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, **SMALL}
    model = hugging_face("CLIPModel", text_config=words, vision_config={"image_size": 16, "patch_size": 4, **SMALL})
    return model, {"input_ids": text()["input_ids"], "pixel_values": torch.randn(2, 3, 16, 16), "return_loss": True}


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    patches = {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2], "num_encoder_blocks": 2}
    model = hugging_face("SegformerForSemanticSegmentation", num_labels=5, decoder_hidden_size=16, **stages, **patches)
    return model, {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(5, (2, 32, 32))}


def t5():
    sizes = {"vocab_size": WORDS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    return hugging_face("T5ForConditionalGeneration", use_cache=False, decoder_start_token_id=0, **sizes), text()


ARCHITECTURES = {
    "mixtral": lambda: decoder("MixtralForCausalLM", num_key_value_heads=2, output_router_logits=True),
    "gemma2": lambda: decoder("Gemma2ForCausalLM", num_key_value_heads=2, head_dim=8, sliding_window=5),
    "gpt2": lambda: decoder("GPT2LMHeadModel", bos_token_id=1, eos_token_id=1),
    "mamba": lambda: decoder("MambaForCausalLM", state_size=4),
    "deberta_v2": lambda: decoder("DebertaV2ForMaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "t5": t5,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "clip": clip,
    "segformer": segformer,
    "convnext": lambda: from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), ls_init_value=0.5),
    "efficientnet": lambda: from_timm("test_efficientnet", 64),
    "swin": lambda: from_timm(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=12, depths=(2, 1), num_heads=(2, 4)
    ),
}


def without_dropout(model):
    """Training mode, but with nothing random, since Cupola does not draw eager's numbers."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train()
    return model


def observe(model, inputs, wrap, training):
    model = copy.deepcopy(model)
    with torch.set_grad_enabled(training):
        output = wrap(without_dropout(model) if training else model.eval())(**inputs)
    if training:
        (output.loss if hasattr(output, "loss") else output.sin().mean()).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return {"output": pytree.tree_leaves(output), "gradients": gradients, "buffers": dict(model.named_buffers())}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "gradients"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_matches_eager(name, training, device):
    model, inputs = ARCHITECTURES[name]()
    model, inputs = model.to(device), pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
    built = cupola.stats()["programs_built"]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = observe(model, inputs, lambda m: torch.compile(m, backend="cupola"), training)
        wanted = observe(model, inputs, lambda m: m, training)
    assert cupola.stats()["programs_built"] > built
    for (path, want), got in zip(pytree.tree_leaves_with_path(wanted), pytree.tree_leaves(found), strict=True):
        # Relative to the tensor's largest value, since gradients are of all magnitudes.
        largest = want.abs().max().item() if isinstance(want, torch.Tensor) and want.is_floating_point() else 0
        message = f"{pytree.keystr(path)}: {{}}".format
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * largest + 1e-6, msg=message)
