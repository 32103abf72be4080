"""transformers' Trainer, under its monitor and as the source of a dry run."""

import json
import pickle

import pytest
import torch

import datafetch
from tests.support import generator_states, outputs, same, seed
from tests.training import BAD_BATCH, Costs, spikes

transformers = pytest.importorskip("transformers")


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, features, labels):
        return {"loss": labels.mean() + 0.001 * super().forward(torch.dropout(features, 0.5, self.training)).mean()}


class Jitter:
    def __call__(self, features):
        return features + torch.rand(4)


class Rows(Costs):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.transform = Jitter()

    def __getitem__(self, index):
        features, cost = super().__getitem__(index)
        return {"features": self.transform(features), "labels": cost, "unused": index}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer_for(folder, *callbacks, kind=InOrder, rows=None, **options):
    seed()
    options = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 40,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "save_steps": 12,
        "logging_steps": 5,
        "eval_strategy": "epoch",
        **options,
    }
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, use_cpu=True, **options)
    evaluation = {"one": Rows(None), "other": Rows(None)}
    return kind(Net(), arguments, train_dataset=rows or Rows(), eval_dataset=evaluation, callbacks=list(callbacks))


def outcome(trainer, **options):
    trainer.train(**options)
    losses = [(one.get("loss"), one.get("eval_one_loss")) for one in trainer.state.log_history]
    return trainer.model.state_dict(), losses, generator_states()


def test_the_monitor_changes_no_bit_and_blames_the_batch_under_accumulation(tmp_path, capsys):
    bare = outcome(trainer_for(tmp_path / "bare"))
    monitor = datafetch.TransformersMonitor("stats")
    trainer = trainer_for(tmp_path / "seen", monitor)
    assert same(outcome(trainer), bare)
    assert isinstance(monitor, transformers.TrainerCallback)
    assert {tuple(one.indices) for one in spikes(monitor.capture)} == {tuple(range(4 * BAD_BATCH, 4 * BAD_BATCH + 4))}
    assert "loss-spike" in capsys.readouterr().out
    places = {(one.split, one.loader, one.epoch) for one in monitor.capture.records}
    assert places == {(*loader, epoch) for loader in (("train", 0), ("val", 0), ("val", 1)) for epoch in (0, 1)}
    history = trainer.state.log_history
    assert [0 < one["data/wait_share"] <= 1 for one in history if "loss" in one] == [True] * 4
    assert all("eval_data/wait_share" in one for one in history if "eval_one_loss" in one)
    saved = [json.loads((tmp_path / run / "checkpoint-12/trainer_state.json").read_text()) for run in ("bare", "seen")]
    assert [list(one) for one in saved[0]["log_history"]] == [list(one) for one in saved[1]["log_history"]]
    assert len(pickle.loads(pickle.dumps(monitor)).capture.records) == len(monitor.capture.records)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_keeps_the_trainers_numbers(tmp_path, workers):
    trainer_for(tmp_path, max_steps=12).train()
    resume = {"resume_from_checkpoint": str(tmp_path / "checkpoint-12")}
    options = {"dataloader_num_workers": workers, "eval_strategy": "no"}
    bare = outcome(trainer_for(tmp_path, **options), **resume)
    events = []
    monitor = datafetch.TransformersMonitor(callbacks=[{"on_train_step_start": events.append}])
    trainer = trainer_for(tmp_path, **options)
    trainer.add_callback(monitor)
    assert same(outcome(trainer, **resume), bare)
    expected = [(1, batch) for batch in range(6, 30)]
    assert [(one.epoch, one.batch) for one in events] == expected
    assert [(one.step, one.epoch, one.batch) for one in monitor.capture.steps] == [
        (11 + batch // 3, epoch, batch) for epoch, batch in expected
    ]
    (spike,) = spikes(monitor.capture)
    assert "went to 101," in spike.message


def test_it_warns_at_once_and_lets_go_after_an_exception(tmp_path, capsys):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise OSError("full")

    rows, monitor = Rows(), datafetch.TransformersMonitor()
    rows.features[5] = float("nan")
    trainer = trainer_for(tmp_path, monitor, Stop(), rows=rows)
    with (
        pytest.warns(RuntimeWarning, match="train epoch 0, batch 1 is not finite"),
        pytest.raises(OSError, match="full"),
    ):
        trainer.train()
    assert "non-finite" in capsys.readouterr().out
    assert not monitor.data_fetcher.enabled
    assert "training_step" not in vars(trainer)


def test_evaluate_and_predict_alone_and_a_removed_monitor(tmp_path):
    monitor = datafetch.TransformersMonitor()
    trainer = trainer_for(tmp_path, monitor)
    assert list(trainer.evaluate()) == list(trainer_for(tmp_path).evaluate())
    trainer.predict(Rows())
    assert {one.split for one in monitor.capture.records} == {"val", "predict"}
    trainer.remove_callback(monitor)
    monitor.data_fetcher.reset()
    trainer.evaluate()
    assert not monitor.capture.records


@pytest.mark.parametrize("workers", [0, 2])
def test_dry_runs_use_the_trainers_loaders_and_leave_training_as_it_was(tmp_path, workers):
    options = {"kind": transformers.Trainer, "max_steps": 3, "dataloader_num_workers": workers}
    options["dataloader_persistent_workers"] = workers > 0
    monitor = datafetch.TransformersMonitor()
    bare = outcome(trainer_for(tmp_path, monitor, **options))
    trainer = trainer_for(tmp_path, **options)
    peeked, scanned = datafetch.peek(trainer), datafetch.scan(trainer, batches=3)
    datafetch.replay(trainer, scanned, outputs(scanned, "load_sample")[5].index)
    assert same(outcome(trainer), bare)
    batches = outputs(peeked, "collate")
    assert [(one.split, one.loader, len(one.value["labels"])) for one in batches] == [
        ("train", 0, 4),
        ("val", 0, 40),
        ("val", 1, 40),
    ]
    assert list(batches[0].value) == ["features", "labels"]
    trained = [one.index for one in outputs(monitor.capture, "load_sample", split="train")]
    assert [one.index for one in outputs(scanned, "load_sample", split="train", epoch=0)] == trained[:12]
    assert peeked._selection.store.run.model.name == "Net"


def test_a_trainer_without_data_or_given_to_wrap_is_refused(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.train_dataset = trainer.eval_dataset = None
    with pytest.raises(ValueError, match="neither a train_dataset nor an eval_dataset"):
        datafetch.peek(trainer)
    with pytest.raises(TypeError, match="TransformersMonitor"):
        datafetch.wrap(trainer)


def test_the_trainers_tokenizer_is_used_unless_another_is_given(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    trainer = trainer_for(tmp_path, monitor := datafetch.TransformersMonitor())
    trainer.processing_class = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    trainer.evaluate()
    captures = [monitor.capture, datafetch.peek(trainer), datafetch.peek(trainer, tokenizer=["x", "y"])]
    assert [[one.size for _, one in each._selection.store.run.vocabularies] for each in captures] == [[3], [3], [2]]
