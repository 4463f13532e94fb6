import argparse
import json
import os
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed import checkpoint as dcp

from lightning_forge import ForgeWarning
from lightning_forge.common.checkpoints import WeightsError, holds_refused, open_weights, raw, torch_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state():
    generator = torch.Generator().manual_seed(1)
    return {
        "a.weight": torch.randn(7, 5, 3, generator=generator),
        "a.bias": torch.randn(9, generator=generator).bfloat16(),
        "b.mask": torch.rand(4, 4, generator=generator) > 0.5,
        "b.count": torch.tensor(3),
        "b.empty": torch.empty(0, 2),
    }


def write_shards(folder, tensors):
    folder.mkdir()
    places = {key: f"part-{key[0]}.safetensors" for key in tensors}
    for name in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_deflated(path, tensors):
    torch.save(tensors, "plain.pt")
    with zipfile.ZipFile("plain.pt") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


WRITERS = {
    "state_dict": lambda path, tensors: torch.save(tensors, path),
    "checkpoint": lambda path, tensors: torch.save(
        {"hyper_parameters": argparse.Namespace(root=Path("data")), "state_dict": tensors}, path
    ),
    "legacy": lambda path, tensors: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "deflated": write_deflated,
    "safetensors": lambda path, tensors: save_file(tensors, path),
    "shards": write_shards,
    "distributed": lambda path, tensors: dcp.save(
        {"state_dict": tensors, "optimizer_0": {"step": torch.ones(1)}}, checkpoint_id=path, no_dist=True
    ),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_reads_back_whole_and_in_slices(kind, remote, tmp_path):
    if kind == "legacy" and torch.__version__ >= "2.16":
        pytest.skip("torch no longer reads this format with `weights_only=True`")
    path = tmp_path / "my wéights"
    WRITERS[kind](path, state())
    if remote:
        url = f"memory://{tmp_path.name}/weights"
        fsspec.filesystem("memory").put(str(path), url, recursive=True)
        path = url
    with open_weights(path) as source:
        assert source.shapes == {key: tensor.shape for key, tensor in state().items()}
        torch.testing.assert_close({key: source.read(key) for key in source.shapes}, state(), rtol=0, atol=0)
        index = (slice(2, 6), slice(1, 3))
        assert torch.equal(source.read("a.weight", index), state()["a.weight"][index])
        source.read("a.weight", index, out := torch.empty(3, 2, 4, dtype=torch.float64).permute(2, 1, 0))
        assert torch.equal(out, state()["a.weight"][index].double())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations(range(3)), st.lists(st.slices(5).filter(lambda s: (s.step or 1) > 0), max_size=3))
@pytest.mark.heavy
def test_any_slice_of_any_layout(monkeypatch, order, index):
    monkeypatch.setattr(raw, "_BLOCK_BYTES", 32)
    tensor = torch.arange(216.0).view(6, 6, 6)[1:, 1:, 1:].permute(order)
    torch.save({"view": tensor}, "view.pt")
    fsspec.filesystem("memory").put("view.pt", "memory://view.pt")
    for path in ("view.pt", "memory://view.pt"):
        with open_weights(path) as source:
            assert torch.equal(source.read("view", tuple(index)), tensor[tuple(index)])


def test_a_torch_file_is_read_lazily_with_ties_and_extra_state(monkeypatch):
    monkeypatch.delattr(torch_file, "in_memory")
    tied = torch.randn(3, 3)
    torch.save({"x": tied, "y": tied, "z": tied[1] + 1, "_extra_state": {"scale": torch.ones(2), "n": 4}}, "w.pt")
    with open_weights("w.pt") as source:
        assert torch.equal(source.read("y"), tied)
        assert torch.equal(source.read("z"), tied[1] + 1)
        torch.testing.assert_close(source.extra, {"_extra_state": {"scale": torch.ones(2), "n": 4}})


def touch(name):
    Path(name).touch()


class Touch:
    def __reduce__(self):
        return touch, ("touched",)


def test_code_in_a_checkpoint_is_never_run():
    torch.save({"state_dict": state(), "callbacks": Touch()}, "w.ckpt")
    with open_weights("w.ckpt") as source:
        assert set(source.shapes) == set(state())
    assert not Path("touched").exists()


@pytest.mark.parametrize("kind", ["state_dict", "safetensors", "shards", "distributed"])
def test_truncation_is_found_on_opening(kind, tmp_path):
    path = tmp_path / "w"
    WRITERS[kind](path, state())
    file = path if path.is_file() else next(p for p in path.iterdir() if p.suffix in (".safetensors", ".distcp"))
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(WeightsError, match="truncated"):
        open_weights(path)


def test_truncation_after_opening_is_an_error_not_a_crash():
    save_file(state(), "w.safetensors")
    with open_weights("w.safetensors") as source:
        Path("w.safetensors").write_bytes(b"")
        with pytest.raises(WeightsError, match=r"a\.weight.*truncated"):
            source.read("a.weight")


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors", "memory://x", "..\\outside"])
def test_an_index_cannot_lead_outside_its_folder(name, tmp_path):
    save_file(state(), "outside.safetensors")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.bias": name}}))
    with pytest.raises(WeightsError, match="outside its folder"):
        open_weights("model")


def test_what_is_not_a_checkpoint():
    Path("notes.pt").write_text("some text, and no weights")
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    Path("folder").mkdir()
    causes = {"nowhere": "does not exist", "notes.pt": "notes.pt", "module.pt": "state.dict", "folder": "no checkpoint"}
    for path, cause in causes.items():
        with pytest.raises(WeightsError, match=cause):
            open_weights(path)


@pytest.mark.parametrize(
    "nest",
    [
        lambda state: {"net": state},
        lambda state: {"weights": state, "epoch": 3, "rng": torch.ones(2), "model": {"width": 4}},
        lambda state: {"G": state, "optimizer": {"state": {0: {"step": torch.ones(())}}, "param_groups": []}},
        lambda state: {"run": {"ema": state}},
        lambda state: {"state_dict": state, "ema": {"a.weight": torch.ones(1)}},
    ],
)
def test_a_state_dict_is_found_under_any_single_key(nest):
    torch.save(nest(state()), "w.pt")
    with open_weights("w.pt") as source:
        torch.testing.assert_close({key: source.read(key) for key in source.shapes}, state(), rtol=0, atol=0)


def test_two_nested_state_dicts_are_named():
    torch.save({"generator": state(), "critic": state()}, "w.pt")
    with pytest.raises(WeightsError, match=r"several state dicts \(generator, critic\)"):
        open_weights("w.pt")


def test_the_other_entries_are_read_on_request():
    torch.save({"state_dict": state(), "epoch": 3, "ema": [torch.arange(3)], "config": Touch()}, "w.ckpt")
    with open_weights("w.ckpt") as source:
        assert (source.entries["epoch"](), source.entries["ema"]()[0].tolist()) == (3, [0, 1, 2])
        with pytest.raises(WeightsError, match=r"`config` holds objects.*add_safe_globals"):
            source.entries["config"]()
        assert holds_refused(source.entries["config"](allow_refused=True))


def test_a_single_file_wins_over_the_index_of_an_earlier_save(tmp_path):
    write_shards(folder := tmp_path / "model", state())
    save_file({"new": torch.ones(2)}, folder / "model.safetensors")
    for shard in folder.glob("part-*"):
        shard.unlink()
    with open_weights(folder) as source:
        assert list(source.shapes) == ["new"]
    save_file(state(), folder / "model-00001-of-00001.safetensors")
    with pytest.warns(ForgeWarning, match="holds both"), open_weights(folder) as source:
        assert list(source.shapes) == ["new"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 100_000, "nested too deeply"),
        (json.dumps({"weight_map": {str(key): f"{key}.safetensors" for key in range(50_000)}}), "0.safetensors does"),
        (json.dumps({"weight_map": {"a": "../" * 10_000}}), "outside its folder"),
        (json.dumps({"weight_map": {"a": [1]}}), "not an index"),
        (None, "too large for an index"),
    ],
    ids=["deep", "many shards", "long name", "no name", "oversized"],
)
def test_a_bad_index_gets_a_short_error(text, cause):
    Path("index.json").write_text(text or "")
    if text is None:
        os.truncate("index.json", 1 << 30)
    with pytest.raises(WeightsError, match=cause) as caught:
        open_weights("index.json")
    assert len(str(caught.value)) < 700


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fn])
def test_the_narrowest_floats(dtype):
    data = torch.arange(24, dtype=torch.uint8).view(4, 6)
    save_file({"packed": data.view(dtype)}, "w.safetensors")
    with open_weights("w.safetensors") as source:
        assert source.dtypes == {"packed": dtype}
        assert torch.equal(source.read("packed", (slice(1, 3),)).view(torch.uint8), data[1:3])
