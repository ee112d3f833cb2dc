"""Pretrained weights: conversion, assignment to backbones, and hub revisions."""

import hashlib
import json
import re
import shutil
from unittest import mock

import chex
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import RemoteEntryNotFoundError
from weight_files import make_resnet_tensors, write_dinov2

import covidjax
from covidjax import InputError
from covidjax.backbones import BACKBONES
from covidjax.backbones.conversion import convert_weights
from covidjax.features.pretrained import (
    PINNED_CHECKSUMS,
    configure_backbone,
    find_weights,
    load_weights,
)
from covidjax.inference.methods import resolve_method

RESNET = BACKBONES["resnet18"]


@pytest.fixture(scope="module")
def resnet_tensors():
    return make_resnet_tensors()


def test_weights_load_from_local_directory(resnet_tensors, tmp_path):
    safetensors.numpy.save_file(resnet_tensors, tmp_path / "model.safetensors")
    variables = load_weights(RESNET, find_weights(tmp_path).path)
    kernel = variables["params"]["layer2_0"]["conv1"]["kernel"]
    assert kernel[0, 2, 5, 7] == resnet_tensors["layer2.0.conv1.weight"][7, 5, 0, 2]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layer4.1.bn2.running_var", None, "is missing"),
        ("layer1.2.conv1.weight", np.ones(3), "is not expected"),
        ("conv1.weight", np.ones((64, 1, 7, 7)), "has the wrong shape"),
    ],
)
def test_conversion_rejects_mismatched_tensors(resnet_tensors, name, tensor, message):
    tensors = dict(resnet_tensors)
    if tensor is None:
        del tensors[name]
    else:
        tensors[name] = tensor
    with pytest.raises(InputError, match=f"{name} {message}"):
        convert_weights(RESNET, tensors)


@pytest.fixture
def assign_weights(phantoms, tmp_path, monkeypatch):
    """Return a function that lists the name of each backbone's weights directory, or None."""
    monkeypatch.chdir(tmp_path)
    write_dinov2(tmp_path / "dino")
    # One tensor name is sufficient to identify the architecture of a weights file.
    tensor_names = {
        "res": "layer1.0.conv1.weight",
        "mobile": "conv_stem.weight",
        "other": "x",
        "lr=1": "layer1.0.conv1.weight",
        "next": "stages.0.blocks.0.gamma",
    }
    for directory, tensor_name in tensor_names.items():
        (tmp_path / directory).mkdir()
        safetensors.numpy.save_file({tensor_name: np.ones(1)}, f"{directory}/model.safetensors")
    dataset = covidjax.load_dataset(phantoms)

    def list_weights_directories(features, weights):
        parts = resolve_method(dataset, features=features, weights=weights).parts
        return [part.file.path.parent.name if part.file else None for part in parts]

    return list_weights_directories


@pytest.mark.parametrize(
    ("features", "weights", "expected"),
    [
        ("resnet18+mobilenetv2", ["mobile", "res"], ["res", "mobile"]),
        ("resnet18+mobilenetv2", "mobile", [None, "mobile"]),
        ("dinov2+radiomics+convnext-tiny", ["next", "dino"], ["dino", None, "next"]),
        ("resnet18+resnet18-texture", "lr=1", ["lr=1", "lr=1"]),
        ("resnet18+resnet18-texture", ["resnet18=lr=1", "res"], ["lr=1", "res"]),
        (
            "resnet18-texture+dinov2-texture",
            {"dinov2": "dino", "resnet18-texture": "other"},
            ["other", "dino"],
        ),
        (None, "dino", ["dino"]),
    ],
)
def test_weights_are_assigned_to_matching_backbones(assign_weights, features, weights, expected):
    assert assign_weights(features, weights) == expected


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (["res", "lr=1"], "two sources for resnet18.*NAME=PATH"),
        ("other", "for none of resnet18, radiomics"),
        ("resnet=res", "backbone 'resnet', but `features` has resnet18, radiomics"),
        ("radiomics=res", "radiomics has no trainable parameters"),
    ],
)
def test_assignment_rejects_ambiguous_or_unmatched_weights(assign_weights, weights, message):
    with pytest.raises(InputError, match=message):
        assign_weights("resnet18+radiomics", weights)


def test_each_hub_model_is_pinned_to_one_commit():
    sources = [backbone.pretrained for backbone in BACKBONES.values()]
    hub_sources = [source for source in sources if source and source.hub_name]
    assert all(re.fullmatch("[0-9a-f]{40}", source.revision) for source in hub_sources)
    hub_names = {source.hub_name for source in hub_sources}
    name_revision_pairs = {(source.hub_name, source.revision) for source in hub_sources}
    assert len(name_revision_pairs) == len(hub_names)


def test_resolved_hub_revision_is_loaded_and_recorded(phantoms, tmp_path, monkeypatch):
    pinned_revision = BACKBONES["dinov2"].pretrained.revision
    main_revision = "f" * 40
    repository = tmp_path / "models--facebook--dinov2-small"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(main_revision)
    write_dinov2(repository / "snapshots" / pinned_revision)
    write_dinov2(repository / "snapshots" / main_revision, use_swiglu=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    dataset = covidjax.load_dataset(phantoms)

    for suffix, revision in [("", pinned_revision), ("@main", main_revision)]:
        weights = f"facebook/dinov2-small{suffix}"
        method = resolve_method(dataset, features="dinov2", weights=weights)
        settings = method.describe_settings()
        assert settings["weights_revisions"] == {"dinov2": revision}
        assert method.backbone.module.use_swiglu == (revision == main_revision)
        assert str(tmp_path) not in json.dumps(settings)
    default_settings = resolve_method(dataset).describe_settings()
    assert default_settings["weights_revisions"]["dinov2-compact"] == pinned_revision


def load_dinov2(source):
    file = find_weights(source)
    backbone = configure_backbone(BACKBONES["dinov2"], file)
    return load_weights(backbone, file.path)


def write_shards(directory, tensors):
    """Replace the weights file by two shards and their index."""
    (directory / "model.safetensors").unlink()
    shard_names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {name: shard_names[index % 2] for index, name in enumerate(tensors)}
    for shard_name in shard_names:
        shard = {name: tensors[name] for name in tensors if weight_map[name] == shard_name}
        safetensors.numpy.save_file(shard, directory / shard_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    "name", ["", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_sharded_weights_equal_single_file(tmp_path, name):
    directory = tmp_path / "dino"
    tensors = write_dinov2(directory)
    expected = load_dinov2(directory)
    write_shards(directory, tensors)
    chex.assert_trees_all_equal(load_dinov2(directory / name), expected)
    assert sorted(find_weights(directory / name).list_tensor_names()) == sorted(tensors)
    (directory / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match=r"Cannot read .*model-00001-of-00002"):
        load_dinov2(directory / name)


def test_shard_index_must_name_sibling_files(tmp_path):
    index_file = tmp_path / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(InputError, match="as an index of shards"):
        load_weights(RESNET, index_file)


def test_sharded_hub_model_downloads_every_shard(tmp_path, monkeypatch):
    remote, snapshot = tmp_path / "remote", tmp_path / ("f" * 40)
    tensors = write_dinov2(remote)
    expected = load_dinov2(remote)
    write_shards(remote, tensors)
    snapshot.mkdir()

    def download_file(hub_name, file_name, revision):
        if not (remote / file_name).exists():
            raise RemoteEntryNotFoundError(file_name, response=mock.MagicMock())
        return shutil.copy(remote / file_name, snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    chex.assert_trees_all_equal(load_dinov2("owner/sharded"), expected)


@pytest.mark.parametrize("use_swiglu", [False, True])
def test_projection_names_equal_legacy_names(tmp_path, use_swiglu):
    """The names are those of ``Dinov2ForImageClassification`` in transformers 5.27."""
    directory = tmp_path / "dino"
    tensors = write_dinov2(directory, use_swiglu)
    expected = load_dinov2(directory)
    renames = {
        "attention.query": ["q_proj"],
        "attention.key": ["k_proj"],
        "attention.value": ["v_proj"],
        "output.dense": ["o_proj"],
        "weights_in": ["gate_proj", "up_proj"],
        "weights_out": ["down_proj"],
    }
    renamed = {}
    for name, tensor in tensors.items():
        old = next((old for old in renames if old in name), None)
        names = [name.replace(old, new) for new in renames[old]] if old else [name]
        for new_name, part in zip(names, np.split(tensor, len(names)), strict=True):
            renamed[f"dinov2.{new_name}"] = part
    safetensors.numpy.save_file(renamed, directory / "model.safetensors")
    chex.assert_trees_all_equal(load_dinov2(directory), expected)


def configure_preprocessing(directory, **settings):
    write_dinov2(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"crop_size": 32} | settings))
    return configure_backbone(BACKBONES["dinov2"], find_weights(directory)).module


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"image_mean": 0.5, "image_std": 0.25}, (0.2 - 0.5) / 0.25),
        ({"do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3}, (51 - 120) / 60),
        ({"do_rescale": False, "do_normalize": False}, 51),
        ({"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}, 51 / 127.5 - 1),
        ({"rescale_factor": 1 / 65535, "do_normalize": False}, 0.2),
    ],
)
def test_preprocessor_rescaling_is_applied(tmp_path, settings, expected):
    module = configure_preprocessing(tmp_path / "dino", **settings)
    actual = (51 / 255 - np.array(module.mean)) / module.std
    np.testing.assert_allclose(actual, [expected] * 3, rtol=1e-6)


def test_unit_range_statistics_without_rescaling_are_ambiguous(tmp_path):
    with pytest.raises(InputError, match="ambiguous: do_rescale is false"):
        configure_preprocessing(tmp_path / "dino", do_rescale=False, image_mean=0.5, image_std=0.2)


def test_weights_at_pinned_commit_must_match_checksum(tmp_path):
    revisions = {b.pretrained.revision for b in BACKBONES.values() if b.pretrained} - {None}
    assert set(PINNED_CHECKSUMS) == revisions
    directory = tmp_path / BACKBONES["dinov2"].pretrained.revision
    write_dinov2(directory)
    with pytest.raises(InputError, match=r"checksum \w+, expected ae1e99fc"):
        load_dinov2(directory)


def test_hub_blob_must_match_checksum_in_its_name(tmp_path):
    file = tmp_path / "snapshot/model.safetensors"
    write_dinov2(file.parent)
    content = file.read_bytes()
    (tmp_path / "blobs").mkdir()
    file.symlink_to(file.rename(tmp_path / "blobs" / hashlib.sha256(content).hexdigest()))
    load_dinov2(file)
    file.write_bytes(content[:-4] + bytes(4))
    with pytest.raises(InputError, match="to download them again"):
        load_dinov2(file)
