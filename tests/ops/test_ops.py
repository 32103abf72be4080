import dataclasses
import functools
import inspect
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import datafetch
from tests.support import Chain, Items, Noise, Numbers, double_in_place, generator_states, ops_of, outputs, same, seed


def compared(make, workers=0, **options):
    """The capture of a dataset, once its batches are shown to equal the bare ones."""
    runs = []
    for wrapped in (False, True):
        seed()
        loader = DataLoader(make(), 4, num_workers=workers, **options)
        loader = datafetch.wrap(loader, datafetch.BaseDataFetcher(enabled=True)) if wrapped else loader
        runs.append((list(loader), generator_states()))
    assert same(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]
    assert not loader.data_fetcher.capture.notes
    return loader.data_fetcher.capture


def names(capture, **filters):
    return [op.split()[0] for op in ops_of(capture, **filters)]


@pytest.mark.parametrize("module", [T, v2])
def test_torchvision(photos, module):
    def make():
        maybe = module.RandomApply([module.ColorJitter(0.5)], 0.5)
        choice = module.RandomChoice([module.RandomInvert(1), module.Grayscale(3)])
        ops = [module.RandomCrop(16), module.RandomHorizontalFlip(), maybe, choice, module.PILToTensor()]
        return ImageFolder(photos, module.Compose(ops), target_transform=float)

    capture = compared(make, workers=2)
    for index, (path, _) in enumerate(make().samples):
        records = {(one.op or one.stage).split()[0]: one for one in capture.select(index=index).records}
        crop, flip = records["RandomCrop"], records["RandomHorizontalFlip"]
        top, left = crop.params["top"], crop.params["left"]
        assert same(np.array(crop.value), np.array(records["load_sample"].value)[top : top + 16, left : left + 16])
        assert same(np.array(flip.value), np.array(crop.value)[:, :: -1 if flip.params["fired"] else 1])
        assert records["RandomApply"].params["fired"] == ("ColorJitter" in records)
        assert ("RandomInvert" in records) != ("Grayscale" in records)
        assert (records["float"].op, crop.source) == ("float (target_transform)", path)
        assert (crop.op, crop.settings["size"]) == ("RandomCrop (transform.0)", (16, 16))
    assert {one.params["fired"] for one in capture.select(op="RandomApply").records} == {True, False}


def test_v2_with_several_arguments():
    class Pairs(Items):
        def __getitem__(self, index):
            boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(8, 8))
            return self.transform(tv_tensors.Image(torch.rand(3, 8, 8)), {"boxes": boxes})

    capture = compared(lambda: Pairs(range(4), v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize(4)])))
    loaded, flipped, resized, _ = capture.select(index=0).records
    assert [one.value[1]["boxes"].tolist() for one in (loaded, flipped, resized)] == [
        [[0, 0, 2, 2]],
        [[6, 0, 8, 2]],
        [[3, 0, 4, 1]],
    ]
    assert type(resized.value[0]) is tv_tensors.Image


@pytest.mark.parametrize("through_lambda", [False, True])
def test_albumentations(through_lambda):
    A = pytest.importorskip("albumentations")

    class Keywords(Items):
        def __getitem__(self, index):
            return self.transform(**self.items[index])

    def make():
        ops = A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip(), A.OneOf([A.Blur(), A.InvertImg()], p=0.7)], seed=1)
        items = [{"image": np.random.randint(0, 255, (16, 16, 3), "uint8"), "mask": np.eye(16, dtype="uint8")}] * 16
        return Items(items, lambda item: ops(**item)) if through_lambda else Keywords(items, ops)

    capture = compared(make)
    assert set(outputs(capture, "load_sample")[0].value) == {"image", "mask"}
    crop = capture.select(op="RandomCrop").records[0]
    assert (crop.settings["height"], crop.value["mask"].shape, len(crop.params["crop_coords"])) == (8, (8, 8), 4)
    assert {one.params["fired"] for one in capture.select(op="HorizontalFlip").records} == {True, False}
    for one in capture.select(op="OneOf").records:
        assert one.params["fired"] == bool({"Blur", "InvertImg"} & set(names(capture, index=one.index)))
    assert type(A.from_dict(A.to_dict(A.HorizontalFlip()))) is A.HorizontalFlip


def test_ops_that_are_run_through_another_method_than_call():
    """As in AlbumentationsX, which cannot be installed beside albumentations."""

    class Negate:
        __module__, p = "albumentations.stand_in", 1

        def __call__(self, **data):
            return self.apply_in_invocation("context", force_apply=False, **data)

        def apply_in_invocation(self, invocation, /, *, force_apply, **data):
            self.update_transform_params()
            return {"image": -data["image"]}

        def update_transform_params(self):
            return {}

    class Keywords(Items):
        def __getitem__(self, index):
            return self.transform(**self.transform.apply_in_invocation("context", force_apply=True, image=index))

    records = compared(lambda: Keywords(range(4), Negate())).select(index=3).records
    assert [one.value for one in records] == [{"image": 3}, {"image": -3}, {"image": 3}, {"image": 3}]
    assert [one.params for one in records if one.op] == [{"fired": True}] * 2


@pytest.mark.parametrize("lazy", [False, True])
def test_monai(lazy):
    monai = pytest.importorskip("monai")
    M = monai.transforms

    def make():
        flip = M.RandFlipd(["image"], prob=0.5, spatial_axis=0)
        patches = M.RandSpatialCropSamplesd(["image"], (4, 4, 4), num_samples=2)
        ops = M.Compose(
            [M.EnsureTyped(["image"]), patches, flip, M.RandScaleIntensityd(["image"], 0.5, 1), flip], lazy=lazy
        )
        return monai.data.Dataset([{"image": np.random.rand(1, 8, 8, 8)} for _ in range(4)], ops.set_random_state(1))

    capture = compared(
        make, collate_fn=lambda samples: [patch["image"].as_tensor() for one in samples for patch in one]
    )
    places = [op.split(".")[1][0] for op in ops_of(capture, index=0)]
    assert "".join(places) == "01223344"
    patches = capture.select(op="RandSpatialCropSamplesd").records[0].value
    assert [type(patch["image"]) for patch in patches] == [monai.data.MetaTensor] * 2
    assert {one.params["fired"] for one in capture.select(op="RandFlipd").records} == {True, False}
    scale = capture.select(op="RandScaleIntensityd").records[0]
    assert -0.5 <= scale.params["factor"] <= 0.5
    assert scale.settings["factors"] == (-0.5, 0.5)
    assert "factor" not in scale.settings


def test_kornia():
    K = pytest.importorskip("kornia.augmentation")

    class Pairs(Items):
        def __getitem__(self, index):
            return self.transform(torch.rand(1, 3, 8, 8), torch.eye(8)[None, None])

    def make():
        inner = K.ImageSequential(K.ColorJiggle(0.2, p=1))
        ops = K.RandomHorizontalFlip(p=0.5), inner, K.RandomAffine(30, p=1)
        return Pairs(range(8), K.AugmentationSequential(*ops, data_keys=["input", "mask"]))

    capture = compared(make)
    assert names(capture, index=0) == ["RandomHorizontalFlip", "ColorJiggle", "RandomAffine"]
    assert {one.params["fired"] for one in capture.select(op="RandomHorizontalFlip").records} == {True, False}
    affine = capture.select(op="RandomAffine").records[0]
    assert abs(affine.params["angle"][0]) <= 30
    assert affine.settings["p"] == 1


def test_sequential_nested_containers_and_awkward_callables():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        amount: int = 1

        def __call__(self, value):
            return value + self.amount

    class Registered:
        registry = []  # noqa: RUF012

        def __init_subclass__(cls):
            cls.registry.append(cls)

    class Plugin(Registered):
        def __call__(self, value):
            return value

    def make():
        last = Chain(functools.partial(torch.clamp, max=3), Frozen(), Plugin(), T.Lambda(torch.neg))
        last.steps = tuple(last.steps)
        return Numbers(4, T.Compose([nn.Sequential(nn.ReLU(), nn.Linear(2, 2)), torch.Tensor.detach, last]))

    capture = compared(make)
    assert ops_of(capture, index=0) == [
        *("ReLU (transform.0.0)", "Linear (transform.0.1)", "detach (transform.1)", "clamp (transform.2.steps.0)"),
        *("Frozen (transform.2.steps.1)", "Plugin (transform.2.steps.2)", "Lambda:neg (transform.2.steps.3)"),
        "Chain (transform.2)",
    ]
    assert capture.select(op="clamp").records[0].settings == {"max": 3}
    assert Registered.registry == [Plugin]


def test_a_container_that_asks_what_its_ops_are():
    class Asks(Chain):
        def __call__(self, value):
            for step in self.steps:
                value = step(value) + inspect.isfunction(step) + 2 * (step.__class__ is Noise)
            return value

    assert names(compared(lambda: Numbers(4, Asks(Noise(), double_in_place))), index=0) == [
        "Noise",
        "double_in_place",
        "Asks",
    ]


def test_state_on_an_ops_class_or_function_stays_the_users():
    def make():
        class Counts:
            calls = 0

            def __call__(self, value):
                type(self).calls += 1
                return value + Counts.calls

        def shift(value):
            return value + shift.by

        class Weighs(Chain):
            def __call__(self, value):
                counts, shifts = self.steps
                shifts.by = {Counts: value * 2}[type(counts)]
                return shifts(counts(value))

        return Items([torch.ones(2)] * 6, Weighs(Counts(), shift))

    assert {label.split()[0] for label in ops_of(compared(make))} == {"Counts", "shift", "Weighs"}


def test_one_object_in_several_places_is_told_apart():
    class Views(Dataset):
        def __init__(self):
            noise = Noise()
            self.first = self.second = T.Compose([noise, noise, double_in_place, noise])

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.first(torch.ones(2)), self.second(torch.ones(2))

    places = [op.split("(")[1][:-1] for op in ops_of(compared(Views), index=2)]
    assert places == [f"{view}.{at}" for view in ("first", "second") for at in range(4)]


def test_parts_of_a_concatenation_keep_their_own_ops_and_files(photos):
    crop = T.CenterCrop(8)
    one, other = (ImageFolder(photos, T.Compose([*more, crop, T.ToTensor()])) for more in ([], [T.RandomInvert()]))
    capture = compared(lambda: ConcatDataset([Subset(one, [5, 3]), Subset(Subset(other, [9, 20]), [1, 0])]))
    crops = capture.select(op="CenterCrop").records
    assert [one.op for one in crops] == ["CenterCrop (datasets.0.transform.0)"] * 2 + [
        "CenterCrop (datasets.1.transform.1)"
    ] * 2
    assert [(record.index, record.source) for record in crops] == [
        (at, one.samples[row][0]) for at, row in enumerate([5, 3, 20, 9])
    ]


def test_code_between_ops_is_not_mistaken_for_an_op():
    class Between(Numbers):
        def __getitem__(self, index):
            return self.transform(torch.ones(2)).mul_(5)

    capture = compared(lambda: Between(4, double_in_place))
    assert [one.summary.fields[0].max for one in capture.select(index=0).records] == [1, 2, 10]


def test_changes_between_batches_are_followed():
    dataset = Numbers(4, Chain(Noise()))
    loader = datafetch.wrap(DataLoader(dataset), datafetch.BaseDataFetcher(enabled=True))
    iterator = iter(loader)
    next(iterator)
    dataset.transform.steps[0].scale = 5
    next(iterator)
    dataset.transform.steps.append(torch.neg)
    next(iterator)
    dataset.transform = torch.abs
    next(iterator)
    capture = loader.data_fetcher.capture
    assert [one.settings["scale"] for one in capture.select(op="Noise").records] == [0.1, 5, 5]
    assert (names(capture, batch=2), names(capture, batch=3)) == (["Noise", "neg", "Chain"], ["abs"])


@datafetch.op("halve")
def halve(value):
    return value / 2


def test_marked_functions():
    class Marked(Numbers):
        @datafetch.op("shift")
        def shift(self, value):
            return halve(value + 2)

        def __getitem__(self, index):
            return self.transform(self.shift(torch.zeros(1)))

    capture = compared(lambda: Marked(4, T.Compose([halve])), collate_fn=lambda samples: halve(torch.stack(samples)))
    assert [(one.op, one.value.item()) for one in capture.select(index=0).records] == [
        *(
            (None, 0),
            ("halve (transform.0)", 1),
            ("shift (Marked.shift)", 1),
            ("halve (transform.0)", 0.5),
            (None, 0.5),
        ),
    ]
    assert names(capture, stage="collate") == ["halve"]
    assert halve(4) == 2
    assert pickle.loads(pickle.dumps(halve)) is halve
    with pytest.raises(TypeError, match="takes the name of the step"):
        datafetch.op(abs)


def test_ops_that_a_collate_function_uses():
    mixup = v2.MixUp(num_classes=4)

    def collate(samples):
        return mixup(*torch.utils.data.default_collate(samples))

    capture = compared(lambda: [(torch.rand(3, 4, 4), at) for at in range(4)], collate_fn=collate)
    (record,) = capture.select(op="MixUp").records
    assert (record.stage, record.index, list(record.params)) == ("collate", None, ["lam"])


def test_files_are_found_in_lists_tables_wrappers_and_opened_images(photos):
    files = sorted(map(str, photos.glob("*/*.jpg")))[:4]

    class Own(Dataset):
        def __init__(self, **attributes):
            vars(self).update(attributes)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.load(index) if hasattr(self, "load") else index

    def sources(dataset):
        return [one.source for one in outputs(datafetch.peek(dataset), "per_sample_transform")]

    assert sources(Own(mask_paths=["m.png"] * 4, image_paths=files)) == files
    assert sources(Own(rows=[{"label": 1, "image": file} for file in files])) == files
    assert sources(Own(inner=Subset(ImageFolder(photos), [3, 2, 1, 0]))) == files[::-1]
    assert sources(Own(load=lambda index: Image.open(files[3 - index]), files=files)) == files[::-1]
    assert sources(Own(lines=["It rained. A lot.", "See x.org", "1.5", "No."])) == [None] * 4
    assert sources(Own(table=pytest.importorskip("pandas").DataFrame({"y": range(4), "path": files}))) == files
