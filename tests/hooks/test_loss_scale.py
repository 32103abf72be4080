"""A batch's loss is the one that its trainer logs, however it was scaled, divided or compiled on its way."""

import contextlib
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import datafetch
from datafetch.api.everywhere import everywhere
from datafetch.records.log import Origin
from datafetch.session.session import Session
from datafetch.session.settings import Settings
from datafetch.training import losses
from datafetch.training.losses import LossTracker
from datafetch.training.run import TrainingRun


@contextlib.contextmanager
def fake_group(ranks):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def rows(size=96):
    return datafetch.wrap(DataLoader(TensorDataset(torch.randn(size, 4), torch.randint(3, (size,))), 4))


def train(backward, step, model):
    loader, logged = rows(), []
    with loader.data_fetcher.enable("auto"), loader.data_fetcher.watch():
        for number, (features, labels) in enumerate(loader):
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.cross_entropy(model(features), labels)
            logged.append(loss.item())
            backward(loss / 4)
            if number % 4 == 3:
                step()
                model.zero_grad()
    steps = loader.data_fetcher.capture.steps
    assert [one.loss for one in steps] == pytest.approx(logged, rel=1e-3)
    return [one.step for one in steps]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_under_a_scaler_that_skips_steps(is_sharded):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fake_group(1):
        scaler = (ShardedGradScaler if is_sharded else torch.amp.GradScaler)("cpu", init_scale=2.0**22)
        steps = train(lambda x: scaler.scale(x).backward(), lambda: (scaler.step(optimizer), scaler.update()), model)
    assert steps == [number // 4 for number in range(24)]
    assert scaler.get_scale() < 2.0**21


def test_under_a_step_that_calls_no_hook():
    model = nn.Linear(4, 3)

    @torch.no_grad()
    def step():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad

    train(torch.Tensor.backward, step, model)


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_compiled_step_compiles_the_same_and_has_its_losses(has_scaler):
    def run(is_watched):
        torch._dynamo.reset()
        torch.manual_seed(0)
        loader, model, criterion, graphs = rows(16), nn.Linear(4, 3), nn.CrossEntropyLoss(), []
        scaler = torch.amp.GradScaler("cpu", enabled=has_scaler)

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph.forward)
        def step(features, labels):
            loss = criterion(model(features), labels)
            scaler.scale(loss).backward()
            return loss

        with contextlib.ExitStack() as stack:
            if is_watched:
                stack.enter_context(loader.data_fetcher.enable("auto"))
                stack.enter_context(loader.data_fetcher.watch(model, criterion))
            logged = [step(*batch).item() for batch in loader]
        return graphs, logged, [one.loss for one in loader.data_fetcher.capture.steps]

    (bare, logged, _), (graphs, _, ours) = run(False), run(True)
    assert graphs == bare
    assert ours == pytest.approx(logged)


def judged(numbers):
    tracker = LossTracker(session := Session())
    for at, number in enumerate(numbers):
        tracker.add([Origin(batch=at)], torch.tensor(float(number)))
    return [spike.origin.batch for spike in session.store.run.spikes]


@pytest.mark.parametrize("at", [12, 25, 45])
def test_a_jump_after_a_quick_fall_is_a_spike(at):
    falling = [0.1 + 11 * 0.4**step + 0.02 * torch.rand(()).item() for step in range(70)]
    assert judged(falling) == []
    assert judged([10 if step == at else loss for step, loss in enumerate(falling)]) == [at]


def test_noise_during_a_quick_fall_is_none():
    for _ in range(20):
        noise = torch.empty(48).exponential_()
        assert judged((0.1 + 5 * 0.7 ** torch.arange(48)) * (0.2 + 0.8 * noise.clamp(max=4))) == []


class Unfinished:
    def query(self):
        return False


class Failed:
    def query(self):
        raise RuntimeError("CUDA error: device-side assert triggered")


@pytest.mark.parametrize("event", [Unfinished(), Failed()])
def test_a_device_that_hangs_or_has_failed_does_not_hide_the_runs_error(event, monkeypatch):
    monkeypatch.setattr("datafetch.recording.devices._LAST_WAIT", 1e9)
    fetcher = datafetch.BaseDataFetcher()
    training = TrainingRun(fetcher, Settings("light"))
    training._losses._pending.append(losses._Pending([Origin()], torch.zeros(()), event))
    with pytest.raises(ZeroDivisionError), training:
        raise ZeroDivisionError
    assert "were not read" in fetcher.capture.notes[0]


def test_no_loss_is_copied_while_a_graph_is_captured_or_on_a_device_without_events(monkeypatch):
    tracker = LossTracker(session := Session())
    tracker.add([Origin()], torch.zeros((), device="meta"))
    capturing = types.SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    monkeypatch.setattr("datafetch.recording.devices.torch", types.SimpleNamespace(cuda=capturing))
    tracker.add([Origin()], torch.zeros(()))
    assert session.store.run.losses == 0
    assert len(session.store.run.notes) == 2


def test_a_distributed_tensor_is_not_read_and_a_plain_one_stays_resizable():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    with fake_group(2):
        mesh = init_device_mesh("cpu", (2,))

        def collate(indices):
            return {"ids": DTensor.from_local(torch.tensor(indices), mesh, [Shard(0)]), "plain": torch.tensor(indices)}

        loader = datafetch.wrap(DataLoader(range(8), 2, collate_fn=collate))
        with loader.data_fetcher.enable(), loader.data_fetcher.watch():
            for batch in loader:
                batch["plain"].resize_(64)
    ids, plain = loader.data_fetcher.capture.select(stage="collate").records[-1].summary.fields
    assert (ids.shape, ids.max, plain.max) == ((4,), None, 7)
    assert "not read" in ids.note


def language_trainer(folder, callbacks, *, has_own_loss, **options):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **small))
    texts = [torch.randint(32, (200 if at % 7 == 0 else 40,)) for at in range(10)]

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).loss

    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(
        folder, report_to=[], disable_tqdm=True, use_cpu=True, save_strategy="no", logging_steps=1, **options
    )
    kind, data = OwnLoss if has_own_loss else transformers.Trainer, [{"input_ids": ids, "labels": ids} for ids in texts]
    return kind(model, arguments, train_dataset=data, callbacks=callbacks)


@pytest.mark.parametrize("has_own_loss", [False, True])
@pytest.mark.parametrize("has_monitor", [True, False])
def test_each_batch_of_a_language_model_is_on_the_scale_of_the_log(tmp_path, has_monitor, has_own_loss):
    monitor = datafetch.TransformersMonitor()
    trainer = language_trainer(tmp_path, [monitor] * has_monitor, has_own_loss=has_own_loss, learning_rate=0)
    with contextlib.ExitStack() as stack:
        if not has_monitor:
            training = stack.enter_context(TrainingRun(monitor.data_fetcher, Settings("auto")))
            stack.enter_context(everywhere(monitor.data_fetcher, training))
        trainer.train()
    # A new model gives each token about the same loss, so each batch has that of its step.
    logged = {one["step"]: one["loss"] for one in trainer.state.log_history if "loss" in one}
    steps = [one for one in monitor.capture.steps if one.step < 3]
    assert [one.loss for one in steps] == pytest.approx([logged[one.step] for one in steps], rel=0.05)
    assert len(steps) == 8
