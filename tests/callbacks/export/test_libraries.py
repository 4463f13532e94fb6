"""Models of other libraries export from a fit with no argument but a path. The slow ones need their library."""

import importlib
import warnings

import einops.layers.torch
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from lightning_forge import Export
from lightning_forge.common._torch import tree_leaves
from tests.callbacks.export_models import Wrapper, run_onnx, token_loader
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy


def library(name):
    with warnings.catch_warnings(action="ignore"):  # its own use of deprecated parts of torch
        pytest.importorskip(name.partition(".")[0])
        return importlib.import_module(name)


class AnyModel(Wrapper):
    def training_step(self, batch):
        return tree_leaves(self.model(*batch))[0].square().mean()


def images(*shape):
    return lambda size: (torch.randn(size, *shape),)


def mixer():
    layers = einops.layers.torch
    patches = layers.Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2)
    return nn.Sequential(patches, nn.Linear(12, 8), nn.GELU(), layers.Reduce("b n d -> b d", "mean")), images(3, 4, 4)


def timm_resnet():
    return library("timm").create_model("resnet18.a1_in1k", pretrained=True), images(3, 64, 64)


def timm_swin():
    return library("timm").create_model("swin_tiny_patch4_window7_224", depths=(2, 2, 1, 1)), images(3, 224, 224)


def torchvision_mobilenet():
    return library("torchvision.models").mobilenet_v3_small(), images(3, 64, 64)


def torchvision_segmenter():
    models = library("torchvision.models.segmentation")
    return models.lraspp_mobilenet_v3_large(weights_backbone=None), images(3, 64, 64)


def monai_unet():
    return library("monai.networks.nets").UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1), images(1, 16, 16, 16)


def diffusers_unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = library("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=16, **blocks
    )
    return model, lambda size: (torch.randn(size, 4, 8, 8), torch.randint(1000, (size,)), torch.randn(size, 5, 16))


SLOW = (timm_resnet, timm_swin, torchvision_mobilenet, torchvision_segmenter, monai_unet, diffusers_unet)


# The upsampler of diffusers branches on the batch size, so the file checks it.
@pytest.mark.filterwarnings("ignore:model.onnx raises unless batch <= 63.*upsampling")
@pytest.mark.parametrize("make", [mixer, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_models_of_other_libraries(make):
    model, batch = make()
    export = Export("model.onnx")
    make_trainer(export).fit(AnyModel(model), DataLoader([batch(2), batch(2)], batch_size=None))
    inputs = batch(5)
    names = [spec.name for spec in export.reports[0].inputs]
    actual, *_ = run_onnx("model.onnx", **dict(zip(names, inputs, strict=True)))
    torch.testing.assert_close(actual, tree_leaves(model.eval()(*inputs))[0], atol=1e-3, rtol=1e-3)


def test_a_llama_with_lora_adapters():
    peft = library("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, num_key_value_heads=1, **sizes))
    model = peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    make_trainer(export := Export("model.onnx", preflight=False)).fit(Wrapper(model), token_loader())
    assert [swap.path.rpartition(".")[2] for swap in export.reports[0].swaps] == ["q_proj", "v_proj"]
    feed = {"input_ids": torch.randint(20, (3, 9)), "attention_mask": torch.ones(3, 9, dtype=torch.long)}
    feed["attention_mask"][0, :4] = 0  # padded on the left, as for generation
    torch.testing.assert_close(run_onnx("model.onnx", **feed)[0], model.eval()(**feed).logits)
