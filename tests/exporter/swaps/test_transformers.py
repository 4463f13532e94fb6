"""transformers' attention kernels, mixtures of experts, and kernels from the Hub."""

import copy
import types

import onnx
import pytest
import torch
from torch import nn

from lightning_forge import Export, ExportError, ForgeWarning, export_model
from lightning_forge.exporter.pipeline import preflight
from tests.exporter.generation import models
from tests.exporter.models import module_of, run_file
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy
transformers = pytest.importorskip("transformers")


def logits_of(net):
    return module_of(lambda self, ids, mask: self.net(ids, mask, use_cache=False).logits, net=net).eval()


def unpadded_attention(layer, query, key, value, mask, scaling, **options):
    """Like flash attention, it skips the padding, and cannot be traced."""
    output = torch.zeros_like(query)
    for row in range(len(query)):
        kept = torch.ones(query.shape[2], dtype=torch.bool) if mask is None else mask[row].bool()
        parts = (each[row][:, kept] for each in (query, key, value))
        output[row][:, kept] = nn.functional.scaled_dot_product_attention(
            *parts, is_causal=layer.is_causal, scale=scaling, enable_gqa=True
        )
    return output.transpose(1, 2), None


@pytest.fixture
def flashy(monkeypatch):
    masks = transformers.masking_utils
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "unpadded", unpadded_attention)
    monkeypatch.setitem(masks.AttentionMaskInterface._global_mapping, "unpadded", masks.flash_attention_mask)
    model = models.decoder("llama")
    model.set_attn_implementation("unpadded")
    return model


def test_a_kernel_that_skips_padding_becomes_sdpa(flashy):
    model = logits_of(flashy)
    with pytest.warns(ForgeWarning, match="At padded positions"):
        report = export_model(model, "m.onnx", [each.flip(1) for each in models.prompts(6, [0, 2])])
    assert list(map(str, report.swaps)) == ["`net` (unpadded -> sdpa)"]
    assert flashy.config._attn_implementation == "unpadded"
    ids, mask = models.prompts(11, [0, 4, 9])
    torch.testing.assert_close(
        run_file("m.onnx", ids, mask)[0][mask > 0], model(ids, mask)[mask > 0], atol=1e-4, rtol=0
    )


def test_a_kernel_that_computes_something_else_is_not_replaced_in_silence(flashy):
    flashy.model.layers[0].self_attn.is_causal = False
    with pytest.raises(ExportError, match=r"\(unpadded -> sdpa\) swapped, `output` differs"):
        export_model(logits_of(flashy), "m.onnx", models.prompts(6, [0, 2]))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "replacement"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_flex_attention(kind, replacement):
    model = models.decoder(kind, head_dim=16, attn_logit_softcapping=1.0 if kind == "gemma2" else None)
    plain = copy.deepcopy(model)
    plain.set_attn_implementation("eager")
    model.set_attn_implementation("flex_attention")
    assert export_model(model, "m.onnx", generate=True).swaps[0].replacement == replacement
    ids, mask = models.prompts(9, [0, 3])
    prompt = {"input_ids": ids, "attention_mask": mask}
    assert models.file_tokens("m.onnx", 8, **prompt) == models.own_tokens(plain, 8, **prompt)


def test_a_forward_from_the_hub_gives_way_to_the_classes_own():
    def kernel(self, x):
        x = torch.from_numpy(x.detach().numpy())
        return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

    pytest.importorskip("kernels")
    model, inputs = logits_of(models.decoder("llama")), models.prompts(6, [0, 2])
    model.net.model.norm.forward = types.MethodType(kernel, model.net.model.norm)
    assert [swap.path for swap in export_model(model, "m.pt2", inputs).swaps] == ["net.model.norm"]
    torch.testing.assert_close(run_file("m.pt2", *inputs)[0], model(*inputs))
    assert model.net.model.norm.forward.__func__ is kernel


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("mixtral", "m.onnx"),
        pytest.param("gpt_oss", "m.pt2", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "m.pt", marks=pytest.mark.slow),
    ],
)
def test_each_expert_gets_only_its_tokens(kind, path):
    sizes = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = logits_of(models.decoder(kind, head_dim=8, **sizes))
    report = export_model(model, path, models.prompts(6, [0, 2]))
    assert [swap.path for swap in report.swaps] == ["net.model.layers.0.mlp.experts"]
    for inputs in (models.prompts(30, [0, 0, 0]), models.prompts(2, [0])):
        torch.testing.assert_close(run_file(path, *inputs)[0], model(*inputs), atol=1e-4, rtol=0)
    if path.endswith("onnx"):
        assert sum(node.op_type == "NonZero" for node in onnx.load(path).graph.node) == 4


@pytest.mark.slow
def test_lora_on_experts_that_train_with_a_router_loss(monkeypatch):
    monkeypatch.setattr(preflight, "LARGE_BYTES", 0)
    peft, model = pytest.importorskip("peft"), models.decoder("mixtral", num_local_experts=4, output_router_logits=True)
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
    adapters = peft.LoraConfig(r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    module = models.Finetuner(peft.get_peft_model(model, adapters))
    make_trainer(Export("m.onnx", generate=True), max_epochs=1).fit(module, models.text_batches())
    model.config.output_router_logits = False
    prompt = dict(zip(("input_ids", "attention_mask"), models.prompts(9, [0, 3]), strict=True))
    assert models.file_tokens("m.onnx", 8, **prompt) == models.own_tokens(module.model, 8, **prompt)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(is not faster|is in 8 bits)")
@pytest.mark.parametrize("quantize", ["int4", "auto"])
def test_experts_that_no_real_token_reached_are_quantized_too(quantize):
    model = models.decoder("mixtral", num_local_experts=16, num_experts_per_tok=1, initializer_range=0.05)
    report = export_model(
        model, "m.onnx", models.prompts(3, [0, 0])[0], generate=True, quantize=quantize, optimize=True
    )
    assert not any(form.failures for form in report.forms)
    (ids, mask), file = models.prompts(20, [0] * 20), models.session("m.onnx")
    logits = models.run(file, {"input_ids": ids, "attention_mask": mask} | models.empty_cache(file, 20))["logits"]
    torch.testing.assert_close(torch.tensor(logits), model(ids).logits[:, -1:], atol=0.5, rtol=0)


@torch.library.custom_op("forge_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


def test_a_custom_operator_in_a_pt2_file_is_named_with_its_library():
    report = export_model(module_of(lambda self, x: double(self.net(x))), "m.pt2", torch.randn(3, 6))
    assert (
        f"The file calls the operator forge_tests::double, so import `{__name__}` before you load it." in report.notes
    )


def test_a_large_model_that_cannot_be_traced_does_not_pass_the_preflight(monkeypatch):
    class Branching(models.Finetuner):
        def forward(self, x):
            return self.model(x) + sum(float(each) for each in x[x > 0])

        def training_step(self, batch):
            return self(batch).mean()

    monkeypatch.setattr(preflight, "LARGE_BYTES", 0)
    trainer = make_trainer(Export("m.onnx"), max_epochs=1)
    with pytest.raises(ExportError, match="before the first optimizer step"):
        trainer.fit(Branching(nn.Linear(4, 1)), torch.utils.data.DataLoader(torch.randn(4, 4), 2))
    assert trainer.global_step == 0
