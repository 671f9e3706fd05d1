import os
import shutil
import signal
import time
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import dermray
from dermray.cluster import Resources
from dermray.datasets.synthetic import KINDS, draw_lesion, write_lesions
from dermray.model.folder import open_model
from dermray.model.head import unpack_head
from dermray.training import loop
from dermray.training.finishing.plan import plan_finishing
from tests.conftest import TINY

pytestmark = pytest.mark.slow
SHORT = TINY | {"epochs": 2, "image_size": 32}


@pytest.fixture
def train(lesions, tmp_path):
    def run(out="model", recipe="fast", engine="local", workers=None, **settings):
        tables = dermray.Tables(labels=lesions / "labels.csv")
        options = {"recipe": recipe, "engine": engine, "workers": workers}
        return dermray.train(
            lesions / "images", tmp_path / out, tables, settings=SHORT | settings, **options
        )

    return run


def head_of(model):
    return unpack_head(model.read(model.spec.members[0].head_file))[0]


def head_weights(model):
    return head_of(model).image_weight


def test_folders_are_classes_and_bad_files_are_listed_and_left_out(tmp_path, capsys):
    for kind in ("nevus", "melanoma"):
        (tmp_path / "photos" / kind).mkdir(parents=True)
        for lesion in range(8):
            draw_lesion(kind, lesion).save(tmp_path / "photos" / kind / f"{lesion}.png")
    (tmp_path / "photos/nevus/cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "map.csv").write_text("name,merged_into\nnevus,mole\n")
    tables = dermray.Tables(label_map=tmp_path / "map.csv")
    model = dermray.train(
        tmp_path / "photos", tmp_path / "model", tables, settings=SHORT, engine="local"
    )
    assert model.spec.classes == ("melanoma", "mole")
    said = capsys.readouterr().err
    assert "nevus/cut.png: " in said
    assert all("No lesion or patient id is known for 16" in text for text in (said, model.card()))
    assert {"README.md", "curves.png", "recipe.json"} < {
        f.name for f in (tmp_path / "model").iterdir()
    }


@pytest.mark.parametrize(
    "recipe", ["dermoscopy-b4", "dermoscopy-b3", "atlas-diagnosis", "atlas-tags"]
)
def test_each_papers_recipe_runs_with_its_own_network(tmp_path, recipe):
    lesions = tmp_path / "lesions"
    write_lesions(lesions, 12)  # few, as these networks are large
    table = lesions / "labels.csv"
    tables = dermray.Tables(tags=table) if recipe == "atlas-tags" else dermray.Tables(labels=table)
    settings = {
        "pretrained": False,
        "epochs": 1,
        "image_size": 64,
        "folds": None,
        "min_class_images": 1,
        "min_tag_images": 1,
    }
    settings |= {"validation": 0.1, "test": 0.1}
    model = dermray.train(
        lesions / "images",
        tmp_path / "model",
        tables,
        recipe=recipe,
        settings=settings,
        engine="local",
    )
    assert len(model.spec.tags or model.spec.classes) == 3
    assert model.spec.embedding_width == {"4": 1792, "3": 1536, "s": 4096}[recipe[-1]]
    turns = {view.angle for view in model.spec.views}
    assert turns == ({0} if recipe.startswith("atlas") else {0, 90, 180, 270})


def test_an_interrupted_run_resumes_to_the_same_model_but_only_with_the_same_settings(
    train, monkeypatch
):
    expected = train("whole")
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    save = loop.Loop._save

    def save_then_die(self):
        save(self)
        if self._state.step == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_save", save_then_die)
        with pytest.raises(KeyboardInterrupt):
            train()
    with pytest.raises(dermray.UserError, match=r"unfinished run with other settings \(seed=0\)"):
        train(seed=1)
    steps, step = [], loop.Loop._step
    monkeypatch.setattr(loop.Loop, "_step", lambda *arguments: steps.append(1) or step(*arguments))
    resumed = train()
    assert len(steps) == 12 - 8
    assert head_weights(resumed) == pytest.approx(head_weights(expected), abs=1e-6)
    assert not (resumed.folder.path / "_training").exists()


def test_other_data_and_foreign_folders_are_refused(lesions, train, tmp_path):
    train()
    fewer = shutil.copytree(lesions / "images", tmp_path / "fewer")
    (fewer / "drawn_0000_0.jpg").unlink()
    tables = dermray.Tables(labels=lesions / "labels.csv")
    with pytest.raises(dermray.UserError, match="other images, labels, metadata or init"):
        dermray.train(fewer, tmp_path / "model", tables, settings=SHORT, engine="local")
    with pytest.raises(dermray.UserError, match="not empty"):
        train("fewer")


def test_a_diverging_loss_stops_the_run(train):
    with pytest.raises(dermray.UserError, match=r"nan.*learning_rate"):
        train(optimizer="sgd", learning_rate=1e30, clip_gradients=None)


def test_a_time_budget_ends_a_schedule_that_epochs_would_not(train):
    card = train(epochs=100_000, minutes=1e-6).card()
    assert "Epoch 1 of 1 was kept" in card
    assert "at one view, for want of time" in card


@pytest.mark.parametrize(
    ("affordable", "expected"),
    [
        (10_000, (1000, 500, 400, "auto", 500 + 1000 + 500 + 9 * 400 + 4 * 600)),
        (4_800, (500, 500, 300, 1, 4_800)),
        (2_000, (500, 500, 200, 1, 3_900)),
        (1_000, (500, 500, 0, 1, 2_100)),
    ],
)
def test_finishing_is_cut_to_the_budget_but_stretches_for_the_stopping_rule(affordable, expected):
    sizes = {"train": 4000, "validation": 500, "test": 600}
    examples = SimpleNamespace(rows=lambda split: range(sizes[split]))
    assert plan_finishing(examples, affordable) == expected


def test_a_restarted_worker_keeps_the_time_that_is_left(train, monkeypatch):
    clock, budgets, run = SimpleNamespace(now=time.time()), [], loop.Loop.run
    monkeypatch.setattr(
        loop, "time", SimpleNamespace(time=lambda: clock.now, monotonic=time.monotonic)
    )

    def run_twice(self):
        run(self)
        self._state.seconds, clock.now = 1800, clock.now + 1800
        self._save()
        run(restarted := loop.Loop(self.job, self.device, print))
        budgets.append(restarted._state.budget)

    monkeypatch.setattr(loop.Loop, "run", run_twice)
    train(minutes=60, epochs=1)
    assert budgets == [pytest.approx(3600, rel=0.1)]


def test_a_run_that_was_killed_holding_its_lock_does_not_block_the_next(
    lesions, place, monkeypatch
):
    monkeypatch.setattr("dermray.storage.lease.LEASE_SECONDS", 0)
    (place / "model/_training/_lock").write_bytes(b"a killed run")
    tables = dermray.Tables(labels=lesions / "labels.csv")
    dermray.train(lesions / "images", str(place / "model"), tables, settings=SHORT, engine="local")
    assert (place / "model/model.json").exists()
    assert not list((place / "model/_training").walk())


def test_a_second_run_into_the_same_folder_is_refused_and_harms_nothing(train, monkeypatch):
    run = loop.Loop.run

    def run_with_a_rival(self):
        with pytest.raises(dermray.UserError, match="Another run is writing"):
            train()
        assert any(self.job.cache.folder.iterdir())
        run(self)

    monkeypatch.setattr(loop.Loop, "run", run_with_a_rival)
    assert train().spec.classes == tuple(sorted(KINDS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "locl"}, "Did you mean 'local'"),
        ({"backbone": "resnet200", "pretrained": True}, "set pretrained=false"),
        ({"backbone": "alexnet", "pretrained": True, "compact": True}, "set compact=false"),
        ({"backbone": "densenet121", "drop_path": 0.1}, "set drop_path=0"),
    ],
)
def test_a_mistake_is_named_before_training(train, options, message):
    with pytest.raises(dermray.UserError, match=message):
        train(**options)


def test_folds_refuse_an_occupied_results_folder_before_training(train, tmp_path):
    (tmp_path / "model-out-of-fold").mkdir()
    (tmp_path / "model-out-of-fold/notes.txt").write_text("mine")
    with pytest.raises(dermray.UserError, match="model-out-of-fold is not empty"):
        train(folds=2)
    assert not (tmp_path / "model").exists()


def test_folds_resume_to_one_row_for_each_image_of_sources_with_the_same_names(tmp_path):
    sources = [tmp_path / "north", tmp_path / "south"]
    for lesion, (source, kind, name) in enumerate(product(sources, list(KINDS)[:2], range(4))):
        (source / kind).mkdir(parents=True, exist_ok=True)
        draw_lesion(kind, lesion, size=(48, 36)).save(source / kind / f"{name}.png")
    settings = SHORT | {"folds": 2, "epochs": 1}
    for _ in range(2):
        dermray.train(sources, tmp_path / "model", settings=settings, engine="local")
        (tmp_path / "model/model.json").unlink()  # as if killed just before the end
    paths = pd.read_parquet(tmp_path / "model-out-of-fold")["path"]
    assert sorted(paths) == sorted(str(f.relative_to(tmp_path)) for f in tmp_path.glob("*/*/*.png"))


def test_folds_give_each_image_one_prediction_from_a_model_that_never_saw_it(train, tmp_path):
    model = train(folds=3, epochs=1, notes="Ours alone.")
    assert (model.card().count("Ours alone."), model.card().count("curves.png")) == (3, 1)
    assert (tmp_path / "model/curves.png").exists()
    rows = pd.read_parquet(tmp_path / "model-out-of-fold")
    assert len(model.spec.members) == rows["model"].nunique() == 3
    assert (len(rows), rows["path"].nunique(), set(rows["split"])) == (120, 120, {"test"})


def test_folds_that_resume_at_once_leave_the_last_no_more_than_its_share(train, monkeypatch):
    left, run = [], loop.Loop.run
    monkeypatch.setattr(
        loop.Loop, "run", lambda self: left.append(self.job.deadline - time.time()) or run(self)
    )
    train(folds=2, epochs=1, minutes=1000)
    assert left == pytest.approx([30_000, 30_000], rel=0.1)


def test_init_starts_from_the_parents_whole_head(tiny_model, lesions, tmp_path):
    tables = dermray.Tables(labels=lesions / "labels.csv", tags=lesions / "labels.csv")
    still = {"init": tiny_model, "epochs": 1, "learning_rate": 1e-9, "refit_head": False}
    child = dermray.train(
        lesions / "images", tmp_path / "child", tables, settings=TINY | still, engine="local"
    )
    ours, theirs = (head_of(model) for model in (child, open_model(tiny_model)))
    for name, values in vars(theirs).items():
        assert getattr(ours, name) == pytest.approx(values, abs=1e-5)


def test_init_carries_over_what_the_parent_knew_and_saw(train, tiny_model, lesions, tmp_path):
    model = train(init=tiny_model, image_size=64, epochs=1, learning_rate=1e-6, seed=5)
    predictions = dermray.load(model, runtime="torch").predict([draw_lesion(k, 999) for k in KINDS])
    assert [prediction.label for prediction in predictions] == list(KINDS)
    dermray.score(lesions / "images", model, tmp_path / "out", runtime="torch", views=1)
    # Another seed would draw another split, but what the parent trained on may judge nothing.
    card = model.card()
    splits = pd.read_parquet(tmp_path / "out")["split"].value_counts()
    assert f"| all images | {splits['train']} | {splits['validation']} | {splits['test']} |" in card


@pytest.mark.parametrize(("halfway_loss", "share"), [(0.4, 0.5), (0.6, 1)])
def test_init_keeps_the_mean_with_its_parent_only_if_that_validates_better(
    train, tiny_model, monkeypatch, halfway_loss, share
):
    losses, trained = [0.5, halfway_loss], []

    def validate(self):
        trained.append(self.network.head().image_weight.copy())
        return losses.pop(0), {"BMCA": 1.0}

    monkeypatch.setattr(loop.Loop, "_validate", validate)
    model = train(init=tiny_model, epochs=1, refit_head=False)
    parent = head_weights(open_model(tiny_model))[: len(KINDS)]
    assert head_weights(model) == pytest.approx(parent + share * (trained[0] - parent), abs=1e-6)
    assert ("averaged with the model" in model.card()) == (share < 1)


def test_an_ensemble_takes_only_views_that_each_member_knows(train, tmp_path):
    members = (
        train("a", epochs=1, flips=False, min_scale=0.9),
        train("b", epochs=1, rotation="none"),
    )
    views = dermray.ensemble(members, tmp_path / "both").spec.views
    assert {(view.angle, view.flip) for view in views} == {(0, False)}
    assert min(view.scale for view in views) >= 0.9


def test_an_ensemble_averages_answers_and_joins_embeddings(train, tiny_model, tmp_path):
    members = train("a"), train("b", backbone="test_vit", image_size=48, color_constancy=False)
    joined = dermray.ensemble([member.folder for member in members], tmp_path / "both")
    first, second, both = (
        dermray.load(model, runtime="torch", precision="fp32").predict(
            draw_lesion("nevus", 0, size=(80, 60))
        )
        for model in (*members, open_model(tmp_path / "both"))
    )
    mean = (first.probabilities["nevus"] + second.probabilities["nevus"]) / 2
    assert both.probabilities["nevus"] == pytest.approx(mean, abs=1e-5)
    assert both.embedding[96:] == pytest.approx(
        second.embedding / np.linalg.norm(second.embedding), abs=1e-5
    )
    with pytest.raises(dermray.UserError, match="other tags"):
        dermray.ensemble([joined, tiny_model], tmp_path / "mixed")


@pytest.mark.parametrize(
    ("cluster", "asked", "expected"),
    [
        (Resources((1,), 0, 0), None, (1, 1, False)),
        (Resources((2, 8), 0, 0), 2, (2, 4, False)),
        (Resources((4, 16, 16), 8, 4), None, (8, 4, True)),
    ],
)
def test_workers_are_sized_from_the_cluster(cluster, asked, expected, monkeypatch):
    from dermray.training import ray_training

    monkeypatch.setattr(ray_training, "resources", lambda: cluster)
    plan = ray_training.scaling_for(asked)
    assert (plan.num_workers, plan.resources_per_worker["CPU"], plan.use_gpu) == expected
    with pytest.raises(dermray.UserError, match="Cannot start 99 workers"):
        ray_training.scaling_for(99)


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
class TestOnRay:
    def test_a_mistake_that_only_one_worker_meets_ends_the_run(self, train, monkeypatch):
        from dermray.training import ray_training

        work = ray_training._work

        def work_with_a_full_disk(job, events, endings):
            from dermray.training.loop import Loop

            def resume(self):
                if self.rank == 1:
                    raise dermray.UserError("The disk is full.")

            Loop._resume = resume
            work(job, events, endings)

        monkeypatch.setattr(ray_training, "_work", work_with_a_full_disk)
        with pytest.raises(dermray.UserError, match=r"^The disk is full"):
            train(engine="ray", workers=2)

    def test_a_killed_worker_goes_on_from_its_checkpoint(self, train, monkeypatch, capsys):
        from dermray.training import ray_training

        work = ray_training._work

        def work_until_killed(job, events, endings):
            from dermray.training import loop

            save, loop.CHECKPOINT_SECONDS = loop.Loop._save, 0

            def save_then_die(self):
                save(self)
                if self._state.step == 8:
                    os.kill(os.getpid(), signal.SIGKILL)

            loop.Loop._save = save_then_die
            work(job, events, endings)

        monkeypatch.setattr(ray_training, "_work", work_until_killed)
        resumed, expected = train(engine="ray"), train("whole")
        assert "Resuming at step 8," in capsys.readouterr().err
        assert head_weights(resumed) == pytest.approx(head_weights(expected), abs=1e-4)

    def test_two_ray_workers_learn_what_one_process_does(self, train):
        # A transformer has no batch statistics, so the two runs differ only by rounding.
        settings = {"backbone": "test_vit", "optimizer": "sgd", "learning_rate": 0.05}
        settings["refit_head"] = False
        alone, shared = train("one", **settings), train("two", engine="ray", workers=2, **settings)
        difference = np.linalg.norm(head_weights(shared) - head_weights(alone))
        assert difference < 0.05 * np.linalg.norm(head_weights(alone))
