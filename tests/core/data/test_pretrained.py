"""Pretrained features, on tiny models that the tests make."""

import hashlib
import json
import shutil
import sys

import numpy as np
import pytest
import torch

from fedveil_core.config import build_config
from fedveil_core.data import pretrained
from fedveil_core.data.encoder import Backbone, Encoder
from fedveil_core.data.features import FeatureMap
from fedveil_core.data.pretrained import extract_features, needs_processor
from fedveil_core.data.rows import Task
from fedveil_core.data.scenario import load_scenario
from fedveil_core.data.verbatim import read_schema
from fedveil_core.errors import InputError

transformers = pytest.importorskip("transformers")

IMAGES = np.random.default_rng(0).integers(256, size=(10, 3, 16, 16), dtype=np.uint8)
VIT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
UNIT = torch.tensor(IMAGES) / 255
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def save_resnet(folder, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
        network = transformers.ResNetModel(config).eval()
    network.save_pretrained(folder)
    return network


@pytest.fixture
def folder(tmp_path):
    save_resnet(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def computed(monkeypatch):
    """The number of images in each pass through a ResNet."""
    sizes, forward = [], transformers.ResNetModel.forward

    def counting(self, pixel_values):
        sizes.append(len(pixel_values))
        return forward(self, pixel_values)

    monkeypatch.setattr(transformers.ResNetModel, "forward", counting)
    return sizes


def features(images, folder, pixels=16):
    return extract_features(images, model=str(folder), pixels=pixels)


def test_features_are_the_models_pooled_output_under_its_own_normalisation(tmp_path):
    network = save_resnet(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": 0.25}')
    expected = network((torch.tensor(IMAGES) / 255 - 0.5) / 0.25).pooler_output.detach().flatten(1)
    found = features(IMAGES, tmp_path)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-5)


def state_processor(folder, kind, **settings):
    settings["image_processor_type"] = f"{kind}ImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def assert_model_sees(pixels, folder, network):
    expected = network(pixels).pooler_output.detach().flatten(1)
    np.testing.assert_allclose(features(IMAGES, folder), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "pixels"),
    [
        ("ViT", {}, 2 * UNIT - 1),
        ("ViT", {"do_normalize": False, "image_mean": None, "image_std": None}, UNIT),
        ("ViT", {"do_rescale": False, "image_mean": 128, "image_std": 64}, (255 * UNIT - 128) / 64),
        ("ViT", {"do_normalize": False, "rescale_factor": 1 / 51}, 5 * UNIT),
        ("MobileViT", {}, UNIT[:, [2, 1, 0]]),
        ("MobileViT", {"do_flip_channel_order": False}, UNIT),
        ("EfficientNet", {"rescale_factor": 2 / 255, "rescale_offset": True}, (2 * UNIT - 1.5) / 0.25),
        ("Unknown", {"do_normalize": False}, UNIT),
    ],
)
def test_the_model_sees_what_its_image_processor_makes(tmp_path, kind, settings, pixels, caplog):
    network = save_resnet(tmp_path)
    state_processor(tmp_path, kind, **settings)
    assert_model_sees(pixels, tmp_path, network)
    assert ("Only the rescaling and normalisation" in caplog.text) == (kind == "Unknown")


def test_an_image_processor_saved_inside_a_processor_is_found(tmp_path):
    network = save_resnet(tmp_path)
    nested = {"image_processor": {"image_processor_type": "MobileViTImageProcessor"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert_model_sees(UNIT[:, [2, 1, 0]], tmp_path, network)


def test_the_statistics_of_a_timm_checkpoint_are_found(tmp_path):
    network = save_resnet(tmp_path)
    network.config.pretrained_cfg = {"mean": [0.5] * 3, "std": [0.5] * 3}
    network.config.save_pretrained(tmp_path)
    assert_model_sees(2 * UNIT - 1, tmp_path, network)


def test_a_processor_that_only_normalises_keeps_the_first_releases_features_and_cache(folder, computed):
    state_processor(folder, "ConvNext", image_mean=MEAN.ravel().tolist(), image_std=SPREAD.ravel().tolist())
    first = extract_features(IMAGES, model=str(folder), pixels=16, normalise_only=True)
    np.testing.assert_array_equal(features(IMAGES, folder), first)
    assert computed == [10] and not needs_processor(str(folder))


def test_features_that_were_only_normalised_are_kept_apart_from_processed_ones(tmp_path):
    network = save_resnet(tmp_path)
    state_processor(tmp_path, "MobileViT")
    first = extract_features(IMAGES, model=str(tmp_path), pixels=16, normalise_only=True)
    expected = network((UNIT - MEAN) / SPREAD).pooler_output.detach().flatten(1)
    np.testing.assert_allclose(first, expected, atol=1e-5)
    assert needs_processor(str(tmp_path))
    assert_model_sees(UNIT[:, [2, 1, 0]], tmp_path, network)


def test_a_masked_autoencoder_sees_every_patch_in_order_and_no_masked_features_from_the_cache(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.ViTMAEConfig(**VIT, image_size=16, patch_size=4, initializer_range=0.5)
        network = transformers.ViTMAEModel(config).eval()
    network.save_pretrained(tmp_path)
    keys = [hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest() for image in IMAGES]
    pretrained._write_shard(pretrained._features_folder(tmp_path, "16px"), keys, np.zeros((10, 8), "f"))
    network.config.mask_ratio = 0.0
    states = network((UNIT - MEAN) / SPREAD, noise=torch.arange(16.0).expand(10, -1)).last_hidden_state
    np.testing.assert_allclose(features(IMAGES, tmp_path), states[:, 0].detach(), atol=1e-4)


def test_a_model_is_refused_if_its_random_numbers_reach_the_features(folder, monkeypatch):
    forward, before = transformers.ResNetModel.forward, torch.get_rng_state()

    def add_noise(scale):
        def noisy(self, pixel_values):
            return forward(self, pixel_values + scale * torch.rand([]))

        monkeypatch.setattr(transformers.ResNetModel, "forward", noisy)

    add_noise(1)
    with pytest.raises(InputError, match="other features each time"):
        features(IMAGES, folder)
    add_noise(0)
    assert features(IMAGES, folder).shape == (10, 8)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_stored_encoder_prepares_pixels_as_it_did_when_it_was_fitted(tmp_path):
    network = save_resnet(tmp_path)
    state_processor(tmp_path, "MobileViT")
    first_release = Backbone(str(tmp_path), 16), (UNIT - MEAN) / SPREAD, b'"format": 1'
    today = Backbone.of(str(tmp_path), 16), UNIT[:, [2, 1, 0]], b'"format": 2'
    for backbone, pixels, version in (first_release, today):
        stored = Encoder("", ["a"], (), FeatureMap(np.zeros(8), np.ones(8)), (3, 16, 16), backbone).to_bytes()
        assert version in stored and (b"processed" in stored) == backbone.processed
        expected = network(pixels).pooler_output.detach().flatten(1)
        np.testing.assert_allclose(read_schema(stored).backbone.extract(IMAGES), expected, atol=1e-5)


def test_a_grey_image_is_treated_as_three_equal_channels(folder):
    grey = IMAGES[:, :1]
    np.testing.assert_allclose(features(grey, folder, 24), features(grey.repeat(3, 1), folder, 24), atol=1e-5)


def test_a_transformer_without_pooler_weights_gives_its_class_token_at_any_size(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.ViTConfig(**VIT, image_size=32, patch_size=8)
        network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0, "image_std": 1}')
    states = network.vit(torch.tensor(IMAGES) / 255, interpolate_pos_encoding=True).last_hidden_state
    found = Backbone.of(str(tmp_path), 16).extract(IMAGES)
    np.testing.assert_allclose(found, states[:, 0].detach(), atol=1e-4)


def test_a_transformer_without_a_class_token_gives_its_classifiers_input_unless_it_was_stored(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.IJepaConfig(**VIT, image_size=16, patch_size=4, initializer_range=0.5)
        network = transformers.IJepaForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    network.classifier, pixels = torch.nn.Identity(), (UNIT - MEAN) / SPREAD
    earlier = Backbone(str(tmp_path), 16), network.ijepa(pixels).last_hidden_state[:, 0]
    today = Backbone.of(str(tmp_path), 16), network(pixels).logits
    # In this order, the earlier features wait in the cache.
    for backbone, expected in (earlier, today):
        stored = Encoder("", ["a"], (), FeatureMap(np.zeros(8), np.ones(8)), (3, 16, 16), backbone).to_bytes()
        found = read_schema(stored).backbone.extract(IMAGES)
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


def test_scans_reach_the_model_through_their_window(folder):
    scans = IMAGES[:, :1].astype(np.float32) * 4 - 1000
    backbone = Backbone.of(str(folder), 16, window=(-1000, 20))
    np.testing.assert_allclose(backbone.extract(scans), features(IMAGES[:, :1], folder), atol=1e-4)
    encoder = Encoder("", ["a"], (), FeatureMap(np.zeros(8), np.ones(8)), (1, 16, 16), backbone)
    assert not encoder.outliers(scans, "new") and "10 of 10" in encoder.outliers(scans + 1000, "new")[0]


def test_another_order_or_subset_computes_only_the_new_images(folder, computed):
    first = features(IMAGES[:6], folder)
    second = features(IMAGES[[9, 5, 0, 9]], folder)
    assert computed == [6, 1]
    np.testing.assert_array_equal(second[1:], [first[5], first[0], second[0]])


def test_a_capped_data_set_computes_only_the_images_in_use(folder, computed):
    data = {"name": "digits", "features": "pretrained", "pretrained": folder, "pixels": 16, "max_rows": 100}
    found = load_scenario(build_config({"data": data | {"components": 3}}))
    assert sum(computed) == len(found.train) + len(found.validation) + len(found.test) == 100 + 256 + 359
    assert found.task == Task((3,), 10)


def test_other_weights_or_another_size_do_not_reuse_the_cache(folder, computed):
    features(IMAGES, folder)
    features(IMAGES, folder, pixels=20)
    save_resnet(folder, seed=1)
    features(IMAGES, folder)
    assert computed == [10, 10, 10]


def test_an_interrupted_extraction_goes_on_where_it_stopped(folder, computed, monkeypatch):
    monkeypatch.setattr(pretrained, "_SHARD", 4)
    counting = transformers.ResNetModel.forward

    def interrupted(self, pixel_values):
        if computed == [4]:
            computed.append(0)
            raise KeyboardInterrupt
        return counting(self, pixel_values)

    monkeypatch.setattr(transformers.ResNetModel, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        features(IMAGES, folder)
    assert features(IMAGES, folder).shape == (10, 8)
    assert computed == [4, 0, 4, 2]


def test_a_damaged_cache_is_computed_again(folder, cache):
    expected = features(IMAGES, folder)
    (shard,) = cache.rglob("*.safetensors")
    content = bytearray(shard.read_bytes())
    content[300] ^= 0xFF
    shard.write_bytes(content)
    np.testing.assert_array_equal(features(IMAGES, folder), expected)


def test_a_hub_model_is_downloaded_once_and_without_code_or_pickles(folder, tmp_path, monkeypatch):
    copy, downloads = tmp_path / "hub", []

    def hub(name, *, allow_patterns, local_files_only=False):
        if not local_files_only:
            downloads.append(allow_patterns)
            shutil.copytree(folder, copy)
        if not copy.exists():
            raise FileNotFoundError(name)
        return str(copy)

    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    np.testing.assert_array_equal(features(IMAGES, "owner/model"), features(IMAGES, "owner/model"))
    (patterns,) = downloads
    assert all(pattern.endswith((".json", ".safetensors")) for pattern in patterns)


def test_a_model_that_the_hub_does_not_give_is_named(monkeypatch):
    def hub(name, **options):
        raise OSError("no connection")

    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    with pytest.raises(InputError, match=r"owner/model.*no connection"):
        features(IMAGES, "owner/model")


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        features(IMAGES, folder)


def test_a_models_own_code_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = '{"AutoConfig": "own.Config", "AutoModel": "own.Model"}'
    (folder / "config.json").write_text(f'{{"model_type": "own", "auto_map": {classes}}}')
    with pytest.raises(InputError, match="cannot be loaded"):
        features(IMAGES, folder)
    assert not (folder / "ran").exists()


def test_a_checkpoint_that_lacks_weights_is_refused(folder):
    transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 2]).save_pretrained(folder)
    with pytest.raises(InputError, match="has no weights for"):
        features(IMAGES, folder)


def test_missing_transformers_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        features(IMAGES, folder)


def test_a_missing_folder_and_rows_that_are_not_images_are_refused(folder):
    with pytest.raises(InputError, match="neither a folder nor a hub name"):
        features(IMAGES, folder / "absent")
    with pytest.raises(InputError, match="grey or colour images"):
        features(np.zeros((4, 30), np.float32), folder)
