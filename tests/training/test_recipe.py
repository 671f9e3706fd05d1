import pytest

from dermray import UserError
from dermray.training.recipe import resolve_recipe


def test_the_dermoscopy_recipe_is_the_papers():
    recipe = resolve_recipe("dermoscopy-b4", {})
    assert (recipe.image_size, recipe.epochs, recipe.batch_size) == (380, 60, 16)
    assert (recipe.optimizer, recipe.schedule, recipe.learning_rate) == ("sgd", "one-cycle", 1e-3)


def test_overrides_are_typed_and_beat_every_section():
    recipe = resolve_recipe("fast", {"image_size": "112", "metadata": "false"}, gpu=True)
    assert (recipe.image_size, recipe.metadata, recipe.frozen) == (112, False, 0)


def test_asking_for_epochs_lifts_the_recipes_time_limit():
    assert resolve_recipe("fast", {}).minutes == 60
    assert resolve_recipe("fast", {"epochs": "100"}).minutes is None
    assert resolve_recipe("fast", {"minutes": "none"}).minutes is None


def test_init_brings_its_backbone(tiny_model):
    recipe = resolve_recipe("fast", {"init": tiny_model})
    assert (recipe.backbone, recipe.image_size, recipe.color_constancy) == ("test_resnet", 64, True)


def test_a_file_that_names_init_keeps_its_own_size(tiny_model, tmp_path):
    (tmp_path / "mine.toml").write_text(f"init = '{tiny_model}'\nimage_size = 48")
    recipe = resolve_recipe(tmp_path / "mine.toml", {})
    assert (recipe.backbone, recipe.image_size) == ("test_resnet", 48)


def test_on_a_gpu_the_default_asks_no_convolutional_network_to_skip_blocks():
    assert resolve_recipe("fast", {"backbone": "densenet121"}, gpu=True).drop_path == 0


@pytest.mark.parametrize(
    ("backbone", "rate"),
    [
        ("alexnet", 1e-3),
        ("efficientnet_b0", 1e-3),
        ("convnext_atto", 7e-5),
        ("tiny_vit_5m_224", 7e-5),
    ],
)
def test_only_networks_without_layer_norm_get_the_high_rate(backbone, rate):
    assert resolve_recipe("fast", {"backbone": backbone}).learning_rate == rate


def test_a_models_resolved_recipe_can_be_used_again(tiny_model):
    assert resolve_recipe(tiny_model / "recipe.json", {}).backbone == "test_resnet"


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("fast", {"epoch": "3"}, "no setting 'epoch'. Did you mean 'epochs'"),
        ("fast", {"epochs": "many"}, "Cannot set epochs to 'many'"),
        ("fast", {"minutes": "nan"}, "Cannot set minutes"),
        ("fast", {"validation": "0.5", "test": "0.5"}, "nothing to train on"),
        ("dermoscopy-b5", {}, "Did you mean 'dermoscopy-b[34]'"),
    ],
)
def test_a_mistake_is_named(name, overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_recipe(name, overrides)
