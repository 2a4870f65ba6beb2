"""Reads a data set of boxes in COCO's JSON format."""

from math import isfinite
from pathlib import Path

from convserve.engine.errors import InputError
from convserve.models.sources.config import Config
from convserve.service.cli.evaluation.boxes import BoxDataSet, LabelledPhoto, TrueBox


def read_coco_json(path: Path, photo_folder: Path | None) -> BoxDataSet:
    """`photo_folder` is the folder of the photos. If it is None, the usual places are tried."""
    document = Config.read(path).values
    try:
        names = [image["file_name"].replace("\\", "/") for image in document["images"]]
        photos, photo_of = dict[str, LabelledPhoto](), dict[object, LabelledPhoto]()
        for image, file in zip(document["images"], _find_photos(names, path, photo_folder), strict=True):
            size = (int(image["width"]), int(image["height"])) if image.get("width") else None
            photo = photos.setdefault(str(file), LabelledPhoto([], size))
            if photo_of.setdefault(image["id"], photo) is not photo:
                raise InputError(f"{path.name}: several images have the id {image['id']}")
        categories = {int(each["id"]): str(each.get("name", "")) for each in document["categories"]}
        for number, each in enumerate(document["annotations"]):
            where, box = f"{path.name}: annotation {each.get('id', number)}", tuple(map(float, each["bbox"]))
            if each["image_id"] not in photo_of or int(each["category_id"]) not in categories:
                raise InputError(f"{where} is for an image or a category that is not listed")
            if len(box) != 4 or min(box[2:]) < 0 or not all(map(isfinite, box)):
                raise InputError(f"{where} has no bbox of left, top, width and height")
            area = float(each.get("area") or 0) or None
            true = TrueBox(int(each["category_id"]), box, area, bool(int(each.get("iscrowd") or 0)))
            photo_of[each["image_id"]].boxes.append(true)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path.name} is not in COCO's format: {error} is missing") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not in COCO's format ({error})") from None
    return BoxDataSet(photos, categories)


def _find_photos(names: list[str], path: Path, photo_folder: Path | None) -> list[Path]:
    """The file for each name. Its folders are dropped if they lead nowhere, as in Label Studio's exports."""
    bare = [Path(name).name for name in names]
    for tried in (names, bare) if len(set(bare)) == len(set(names)) else (names,):
        for folder in [photo_folder] if photo_folder else _usual_folders(path):
            if any((folder / name).is_file() for name in tried):
                return [folder / name for name in tried]
    if photo_folder:
        raise InputError(f"the photos of {path.name} are not in {photo_folder}")
    raise InputError(f"the photos of {path.name} are not beside it: name their folder with --photos")


def _usual_folders(path: Path) -> list[Path]:
    """Where COCO itself, Roboflow, CVAT and FiftyOne put the photos. A folder named for the split comes first."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    return [
        base / below
        for below in (split, f"images/{split}", "", "images", "data")
        for base in (here, here.parent)
    ]
