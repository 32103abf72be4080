import copy
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models
from torchvision import transforms as T

import datafetch
from datafetch.integrations.models.reading import model_facts
from tests.analysis.language import transformers
from tests.analysis.material import IMAGENET, Labelled, photos
from tests.downloads import downloaded


def gpt2(**options):
    sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers().GPT2LMHeadModel(transformers().GPT2Config(**sizes | options))


def found(source, model):
    return [(one.code, one.severity, one.indices) for one in datafetch.scan(source, model=model).check()]


def tokens(width=12, shift=0):
    rows = torch.randint(100, (8, width + shift))
    return [{"input_ids": row[:width], "labels": row[shift:].clone()} for row in rows]


def images(*ops, size=224):
    return DataLoader(Labelled(photos(6), T.Compose([T.ToTensor(), T.Resize(size), *ops])), 3, shuffle=True)


def test_ids_past_the_embedding_name_their_sample_and_the_model_is_unchanged():
    model, rows = gpt2(), tokens()
    assert found(DataLoader(rows, 4, shuffle=True), model) == []
    rows[5]["input_ids"][3] = rows[5]["labels"][3] = 100
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert found(DataLoader(rows, 4, shuffle=True), model) == [("model-mismatch", "error", [5])]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.training
    assert torch.equal(generator, torch.get_rng_state())


def test_rows_longer_than_the_positions():
    assert found(DataLoader(tokens(17), 4, shuffle=True), gpt2()) == [("model-mismatch", "error", list(range(8)))]


def test_the_model_settles_whether_shifted_labels_are_a_fault():
    class OwnLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = gpt2()

        def forward(self, input_ids, labels):
            return nn.functional.cross_entropy(self.inner(input_ids).logits.transpose(1, 2), labels)

    loader = DataLoader(tokens(shift=1), 4, shuffle=True)
    severities = [[one[1] for one in found(loader, model)] for model in (None, gpt2(), OwnLoss(), nn.Embedding(100, 4))]
    assert severities == [["warning"], ["error"], [], []]


def test_images_are_compared_with_a_pretrained_timm_model():
    timm = pytest.importorskip("timm")
    downloaded("timm/resnet18.a1_in1k", "model.safetensors")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3)

    def severities(loader, model=model):
        return [severity for code, severity, _ in found(loader, model) if code == "model-mismatch"]

    assert severities(images(T.Normalize(*IMAGENET))) == []
    assert severities(images()) == severities(images(T.Normalize(0.5, 0.5))) == ["warning"]
    assert severities(images(T.Normalize(*IMAGENET), size=160)) == ["info"]
    assert severities(images(), timm.create_model("resnet18.a1_in1k", num_classes=3)) == ["info"]
    assert not model_facts(model, may_read_weights=False).has_those_weights


def test_a_transformers_model_is_read_with_its_processor(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    kind = transformers().ViTForImageClassification
    kind(transformers().ViTConfig(**sizes, image_size=32, num_labels=3)).save_pretrained(tmp_path)
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 32}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    model = kind.from_pretrained(tmp_path)
    assert (model_facts(model).outputs, model_facts(model).outputs_are_sure) == (3, True)
    assert found(images(T.Normalize(0.5, 0.5), size=32), model) == []
    for loader in (images(T.Normalize(*IMAGENET), size=32), images(T.Normalize(0.5, 0.5), size=48)):
        assert [one[:2] for one in found(loader, model)] == [("model-mismatch", "warning")]


def test_torchvision_weights_are_told_by_their_downloaded_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model, weights = models.squeezenet1_1(), models.SqueezeNet1_1_Weights.DEFAULT
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2])
    assert (model_facts(model).mean, model_facts(model).image_size) == (tuple(IMAGENET[0]), (224, 224))
    assert model_facts(models.squeezenet1_1()).mean == ()


def test_watch_keeps_the_facts_of_its_model_and_so_does_the_file(tmp_path):
    loader = datafetch.wrap(DataLoader(tokens(17), 4))
    with loader.data_fetcher.watch(gpt2()):
        list(loader)
    loader.data_fetcher.capture.save(tmp_path / "run.db")
    assert "model-mismatch" in [one.code for one in datafetch.load(tmp_path / "run.db").check()]


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match=r"model= is an nn\.Module"):
        datafetch.peek([1, 2], model="resnet18")


def test_a_transcript_longer_than_whispers_decoder():
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 1)
    config = transformers().WhisperConfig(d_model=8, max_target_positions=20, **sizes)
    lengths = [18, 20, 21, 9]
    rows = [{"input_features": torch.randn(80, 3000), "labels": torch.randint(300, 900, (size,))} for size in lengths]
    model = transformers().WhisperForConditionalGeneration(config)
    assert found({"val": DataLoader(rows)}, model) == [("model-mismatch", "warning", [2])]


def test_ctc_needs_a_frame_for_each_label_and_one_between_repeats():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    convolutions = {"conv_dim": (4, 4), "conv_stride": (10, 20), "conv_kernel": (10, 20)}
    model = transformers().Wav2Vec2ForCTC(transformers().Wav2Vec2Config(**sizes, **convolutions))
    labels = [torch.arange(2, 12), torch.arange(2, 13), torch.tensor([2, 2, 3, 3, 4, 4, 5, 5])]
    rows = [{"input_values": torch.randn(2000) / 9, "labels": one} for one in labels]
    assert found({"val": DataLoader(rows)}, model) == [("model-mismatch", "warning", [1, 2])]
