"""Other people's loaders open a model folder as it was written, and give the model's own answers to raw text."""

import json
import subprocess

import pytest
import torch

from lightning_forge import export_model
from tests.exporter.models import module_of
from tests.helpers import ROOT

ENVIRONMENT = ROOT / ".venv-loaders"
TEXTS = ["The forge is lit at dawn, and", "What a dull film!"]
NEW_TOKENS = 10

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ENVIRONMENT.exists(), reason="`make test-slow` installs them")]
transformers = pytest.importorskip("transformers")


def printed(*command):
    done = subprocess.run(command, cwd=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert not done.returncode, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def in_python(folder, code):
    start = f"import json\nfolder, texts = {str(folder)!r}, {TEXTS!r}\n"
    return printed(ENVIRONMENT / "bin/python", "-c", f"{start}{code}\nprint(json.dumps(result))")


def in_node(folder, task, call):
    code = f"""
        import {{ env, pipeline }} from "@huggingface/transformers";
        env.allowRemoteModels = false;
        const texts = {json.dumps(TEXTS)};
        const pipe = await pipeline("{task}", {json.dumps(str(folder))}, {{ subfolder: "" }});
        console.log(JSON.stringify({call}));
    """
    return printed("node", "--input-type=module", "-e", code)


def exported(name, auto, folder, **settings):
    model = auto.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = None if settings else dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    export_model(module_of(None, net=model, tokenizer=tokenizer), f"{folder}/", inputs, method="net", **settings)
    return model, tokenizer


@pytest.mark.parametrize(
    ("name", "settings"), [("distilbert/distilgpt2", {}), ("HuggingFaceTB/SmolLM2-135M-Instruct", {"optimize": True})]
)
def test_a_decoder(name, settings, tmp_path, monkeypatch):
    model, tokenizer = exported(name, transformers.AutoModelForCausalLM, tmp_path, generate=True, **settings)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).all_special_tokens == tokenizer.all_special_tokens
    prompt = tokenizer(TEXTS[0], return_tensors="pt")
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0])

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    genai = pytest.importorskip("onnxruntime_genai")
    words, parameters = genai.Tokenizer(served := genai.Model(str(tmp_path))), genai.GeneratorParams(served)
    parameters.set_search_options(max_length=prompt.input_ids.shape[1] + NEW_TOKENS)
    (generator := genai.Generator(served, parameters)).append_tokens(words.encode(TEXTS[0]))
    while not generator.is_done():
        generator.generate_next_token()
    assert words.decode(generator.get_sequence(0)) == expected

    call = f"(await pipe(texts[0], {{ max_new_tokens: {NEW_TOKENS}, do_sample: false }}))[0].generated_text"
    assert in_node(tmp_path, "text-generation", call) == expected
    code = f"""
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(folder), ORTModelForCausalLM.from_pretrained(folder)
result = tokenizer.decode(model.generate(**tokenizer(texts[0], return_tensors="pt"), max_new_tokens={NEW_TOKENS})[0])
"""
    assert in_python(tmp_path, code) == expected


def test_a_classifier(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = exported(name, transformers.AutoModelForSequenceClassification, tmp_path)
    answers = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")(TEXTS)
    expected = [pytest.approx(answer, abs=1e-4) for answer in answers]
    assert in_node(tmp_path, "text-classification", "await pipe(texts)") == expected
    code = """
from optimum.onnxruntime import ORTModelForSequenceClassification
from transformers import pipeline
model = ORTModelForSequenceClassification.from_pretrained(folder)
result = pipeline("text-classification", model, tokenizer=folder)(texts)
"""
    assert in_python(tmp_path, code) == expected


def test_an_embedder_keeps_its_pooling(tmp_path):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer("all-MiniLM-L6-v2", device="cpu")
    inputs = dict(model.tokenizer(TEXTS, padding=True, return_tensors="pt"))
    (method,) = [path for path, layer in model.named_modules() if isinstance(layer, transformers.PreTrainedModel)]
    export_model(model, f"{tmp_path}/", inputs, method=method)
    assert not list(tmp_path.glob("*.safetensors"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS) == model.tokenizer(TEXTS)
    call = '(await pipe(texts, { pooling: "mean", normalize: true })).tolist()'
    code = """
from sentence_transformers import SentenceTransformer
result = SentenceTransformer(folder, backend="onnx").encode(texts).tolist()
"""
    for found in (in_node(tmp_path, "feature-extraction", call), in_python(tmp_path, code)):
        torch.testing.assert_close(torch.tensor(found), torch.tensor(model.encode(TEXTS)), atol=1e-4, rtol=0)
    code = """
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer
inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
result = ORTModelForFeatureExtraction.from_pretrained(folder)(**inputs).last_hidden_state.tolist()
"""
    expected = model.get_submodule(method)(**inputs).last_hidden_state
    torch.testing.assert_close(torch.tensor(in_python(tmp_path, code)), expected, atol=1e-3, rtol=0)
