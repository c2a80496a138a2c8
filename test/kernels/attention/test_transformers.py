"""In transformers' models, all attention is Cupola's and no mask or bias is stored."""

import pytest
import torch
import transformers as hf

import cupola

LENGTH = 320
SMALL = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(vocab_size=99, num_key_value_heads=1, **SMALL)),
    "gemma": lambda: hf.Gemma2Model(
        hf.Gemma2Config(vocab_size=99, num_key_value_heads=1, head_dim=64, sliding_window=96, **SMALL)
    ),
    "bert": lambda: hf.BertModel(hf.BertConfig(vocab_size=99, **SMALL)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=99, d_model=128, d_ff=192, num_layers=1, num_heads=2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_stores_no_mask(name):
    model, ids = MODELS[name]().bfloat16().eval(), torch.ones(4, LENGTH, dtype=torch.long)
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 40], [7], [LENGTH]])

    def encode(ids, mask):
        return model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state

    with torch.no_grad():
        report = cupola.explain(encode, (ids, mask.long()), target="sm_90")
    assert [kernel.kind for kernel in report.kernels].count("attention") == 1
    assert set(report.library_calls) <= {"aten::mm", "aten::addmm"}
    assert [tensor for kernel in report.kernels for tensor in kernel.writes if f"{LENGTH}, {LENGTH}" in tensor] == []


@pytest.mark.parametrize("ordered", [False, True])
def test_training_t5_stores_neither_its_bias_nor_the_gradient_of_that(ordered):
    model = hf.T5EncoderModel(hf.T5Config(vocab_size=99, d_model=128, d_ff=192, num_layers=3, num_heads=2)).bfloat16()
    ids = torch.ones(4, LENGTH, dtype=torch.long)
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 40], [7], [LENGTH]])).long()

    def encode(ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    report = cupola.explain(encode, (ids, mask), target="sm_90", backward=True, options={"deterministic": ordered})
    written = [tensor for kernel in report.kernels for tensor in kernel.writes]
    assert sum(f"[4, 2, {2 * LENGTH - 1}, 1]" in tensor for tensor in written) >= 3
    assert [tensor for tensor in written if f"{LENGTH}, {LENGTH}" in tensor] == []


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("family", [hf.SwinModel, hf.Swinv2Model])
def test_shifted_windows_store_no_scores_and_no_bias(family, trains):
    model = family(family.config_class(image_size=56, depths=[2], num_heads=[3])).bfloat16().eval()
    images = torch.randn(2, 3, 56, 56).bfloat16()
    with torch.set_grad_enabled(trains):
        report = cupola.explain(lambda x: model(x).last_hidden_state, (images,), target="sm_90", backward=trains)
    assert [kernel.kind for kernel in report.kernels].count("attention") == (6 if trains else 2)
    squares = {tensor for kernel in report.kernels for tensor in kernel.writes if "49, 49" in tensor}
    # The eight windows add up the bias's gradient in two copies.
    assert squares <= ({"f32[2, 3, 49, 49]", "f32[1, 3, 49, 49]"} if trains else set())
