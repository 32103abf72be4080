"""Boxes, and the ids in labels and masks."""

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.analysis.cases.registry import albumentations, fault, healthy
from tests.analysis.material import Made, data, photos

WIDTH, HEIGHT = 80, 48


def scenes(count=24):
    """Photos, each with up to three boxes as corners in pixels. Every eighth has none."""
    rng, found = np.random.default_rng(0), []
    for at, image in enumerate(photos(count, height=HEIGHT, width=WIDTH)):
        starts = rng.integers(1, (WIDTH - 22, HEIGHT - 18), (1 + at % 3 if at % 8 != 7 else 0, 2))
        found.append((image, np.float32(np.hstack([starts, starts + rng.integers(6, (22, 18), starts.shape)]))))
    return found


def sizes(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def centres(boxes, size=(WIDTH, HEIGHT)):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / np.float32(size * 2)


def pixels(image):
    return torch.from_numpy(image.copy()).permute(2, 0, 1) / 255


def for_torchvision(image, boxes):
    return pixels(image), {"boxes": torch.as_tensor(boxes), "labels": torch.arange(len(boxes)) + 1}


def detections(make, rows=None, transform=None):
    dataset = Made(rows or scenes(), transform, lambda row: make(*row))
    return data(dataset, collate_fn=lambda samples: list(samples))


@fault("bad-boxes")
def coco_boxes_go_to_torchvision(faulty):
    return detections(lambda image, boxes: for_torchvision(image, sizes(boxes) if faulty else boxes))


@fault("bad-boxes", indices=[5])
def one_annotation_has_no_width(faulty):
    rows = scenes()
    rows[5][1][0, 2] = rows[5][1][0, 0] + (not faulty)
    return detections(for_torchvision, rows)


@fault("bad-boxes", indices=[7, 15, 23])
def an_image_without_objects_gets_a_box_of_zeros(faulty):
    return detections(
        lambda image, boxes: for_torchvision(image, np.zeros((1, 4), "f") if faulty and not len(boxes) else boxes)
    )


@fault("bad-boxes")
def a_flip_leaves_the_corners_swapped(faulty):
    def flip(image, boxes):
        boxes = boxes.copy()
        if image[0, 0, 0] % 2:
            boxes[:, [0, 2]] = WIDTH - boxes[:, [0, 2] if faulty else [2, 0]]
            image = image[:, ::-1]
        return for_torchvision(image, boxes)

    return detections(flip)


def typed(image, boxes, form="XYXY", canvas=(HEIGHT, WIDTH)):
    return {"image": pixels(image), "boxes": tv_tensors.BoundingBoxes(boxes, format=form, canvas_size=canvas)}


@fault("bad-boxes")
def corners_are_declared_as_sizes(faulty):
    return detections(lambda image, boxes: typed(image, boxes, "XYWH" if faulty else "XYXY"))


@fault("bad-boxes")
def relative_boxes_are_declared_as_pixels(faulty):
    return detections(
        lambda image, boxes: typed(image, centres(boxes, (WIDTH, HEIGHT) if faulty else (1, 1)), "CXCYWH")
    )


@fault("bad-boxes")
def the_canvas_has_its_width_first(faulty):
    return detections(lambda image, boxes: typed(image, boxes, canvas=(WIDTH, HEIGHT) if faulty else (HEIGHT, WIDTH)))


@fault("bad-boxes", op="CenterCrop")
def a_crop_leaves_empty_boxes(faulty):
    ops = [v2.CenterCrop(32), *([] if faulty else [v2.SanitizeBoundingBoxes(labels_getter=None)])]
    return detections(typed, transform=v2.Compose(ops))


@fault("bad-boxes")
def yolo_labels_are_divided_by_the_wrong_sides(faulty):
    def labelled(image, boxes):
        rows = centres(boxes, (HEIGHT, WIDTH) if faulty else (WIDTH, HEIGHT))
        return pixels(image), torch.from_numpy(np.insert(rows, 0, np.arange(len(rows)), axis=1))

    return detections(labelled)


@fault("bad-boxes")
def detr_boxes_are_normalised_twice(faulty):
    def encoded(image, boxes):
        boxes = centres(boxes) / np.float32([WIDTH, HEIGHT] * 2 if faulty else 1)
        return {"pixel_values": pixels(image), "labels": {"boxes": boxes, "class_labels": np.arange(len(boxes))}}

    return detections(encoded)


@fault("bad-boxes")
def albumentations_is_told_coco_for_corners(faulty):
    library = albumentations()
    params = library.BboxParams("coco" if faulty else "pascal_voc", label_fields=["labels"], clip=True)
    augment = library.Compose([library.HorizontalFlip(), library.ToTensorV2()], bbox_params=params)

    class Augmented(Made):
        def __getitem__(self, index):
            image, boxes = self.rows[index]
            return self.transform(image=image, bboxes=boxes, labels=[1] * len(boxes))

    return data(Augmented(scenes(), augment), collate_fn=list)


@healthy
def coco_annotations_keep_their_own_format():
    return detections(
        lambda image, boxes: (pixels(image), [{"bbox": box, "category_id": 1} for box in sizes(boxes).tolist()])
    )


@healthy
def boxes_are_padded_to_one_length():
    def padded(image, boxes):
        return for_torchvision(image, np.pad(boxes, ((0, 5 - len(boxes)), (0, 0))))

    return data(Made(scenes(), make=lambda row: padded(*row)))


@healthy
def collation_turns_sizes_into_corners():
    def collate(samples):
        corners = [torch.hstack([one["boxes"][:, :2], one["boxes"][:, :2] + one["boxes"][:, 2:]]) for _, one in samples]
        return torch.stack([image for image, _ in samples]), corners

    return data(Made(scenes(), make=lambda row: for_torchvision(row[0], sizes(row[1]))), collate_fn=collate)


@healthy
def a_document_model_has_boxes_on_its_own_grid():
    def page(image, boxes):
        grid = np.int64(np.resize(scenes(1)[0][1], (12, 4)) * 12)
        return {"pixel_values": pixels(image), "bbox": grid, "attention_mask": np.ones(12, int)}

    return detections(page)


def classified(labels):
    features = np.random.default_rng(0).normal(size=(len(labels), 5)).astype("float32")
    return data(Made(list(zip(features, labels, strict=True))), batch_size=16)


@fault("label-range")
def classes_are_numbered_from_one(faulty):
    return classified([at % 4 + faulty for at in range(32)])


@fault("label-range")
def sentiments_are_numbered_from_minus_one(faulty):
    return classified([at % 3 - faulty for at in range(32)])


@fault("label-range", indices=[9])
def one_label_is_a_code_for_unknown(faulty):
    return classified([99 if at == 9 and faulty else at % 3 for at in range(32)])


@fault("label-range")
def a_binary_mask_keeps_its_grey_levels(faulty):
    rows = [
        {"image": pixels(one), "mask": np.int64(one[..., 0] > one[..., 0].mean()) * (255 if faulty else 1)}
        for one in photos(8)
    ]
    return data(Made(rows))


@healthy
def half_of_the_samples_are_unlabelled():
    return classified([-1 if at % 2 else at % 3 for at in range(32)])


@healthy
def a_margin_loss_takes_minus_one_and_one():
    return classified([at % 2 * 2 - 1 for at in range(32)])


@healthy
def ratings_are_regressed():
    return classified([np.float32(at % 5 + 1) for at in range(32)])


@healthy
def counts_have_a_long_tail():
    return classified([*np.random.default_rng(0).geometric(0.3, 47).tolist(), 60])


@healthy
def collation_subtracts_one_from_the_labels():
    def collate(samples):
        features, labels = torch.utils.data.default_collate(samples)
        return features, labels - 1

    return data(classified([at % 4 + 1 for at in range(32)]).train_dataloader().dataset, collate_fn=collate)
