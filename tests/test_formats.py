import json

import numpy as np
import pytest
from PIL import Image

import xaikit as xk
from xaikit.samples.containers import Box, Sample
from xaikit.samples.formats import coco, common
from xaikit.samples.formats.table import read_table

WIDTH, HEIGHT = 20, 10
OBJECT = np.zeros((HEIGHT, WIDTH), bool)
OBJECT[2:6, 5:15] = True
RUNS = [52, *[4, 6] * 9, 4, 54]  # down the columns


def voc(width=WIDTH, box="<xmin>6</xmin><ymin>3</ymin><xmax>15.0</xmax><ymax>6</ymax>"):
    hand = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>"
    size = f"<size><width>{width}</width><height>{HEIGHT}</height></size>"
    item = f"<object><name>cat</name>{hand}<bndbox>{box}</bndbox></object>"
    return f"<annotation>{size}{item}</annotation>"


def instances(segmentation=None, bbox=(5, 2, 10, 4)):
    image = {"id": 7, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}
    item = {"image_id": 7, "category_id": 3, "bbox": bbox, "segmentation": segmentation}
    categories = [{"id": 3, "name": "cat"}]
    return json.dumps({"images": [image], "annotations": [item], "categories": categories})


@pytest.fixture
def load(tmp_path):
    """Writes the files beside images/a.png, and loads that with the first one's top folder."""
    (tmp_path / "images").mkdir()
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "images/a.png")

    def load(files, **options):
        for name, content in files.items():
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_text(content) if isinstance(content, str) else content.save(path)
        source = tmp_path / next(iter(files)).split("/")[0]
        return xk.load_samples(tmp_path / "images", source, **options)

    return load


def drawn(samples):
    (sample,) = samples.items()
    return [(label, mask.numpy()) for label, mask in sample.read((3, HEIGHT, WIDTH))[1]]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "image,label,xmin,ymin,xmax,ymax\na.png,cat,5,2,15,6"},
        {"a.csv": "File name,x,y,width,height,Class\na,5,2,10,4,cat"},
        {"a.csv": "image,label,x_center,y_center,w,h\na.png,cat,10,4,10,4"},
        {"a.csv": "image,label,x0,y0,x1,y1\na.png,cat,5,2,15,6"},
        {"a.csv": "image,label,x1,y1,x2,y2\na.png,cat,.25,.2,.75,.6"},
        {"a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,20,10,cat,5,2,15,6"},
        {"a.csv": "ImageId,PredictionString\na,cat 5 2 14 5 \nb,x 0 0 1 1\nc,x 0 0 1 1"},
        {"voc/a.xml": voc()},
        {"images/a.xml": voc(width=0)},
        {"a.json": instances()},
        {"a.json": instances([[5, 2, 15, 2, 15, 6, 5, 6]], bbox=None)},
        {"a.json": instances({"size": [HEIGHT, WIDTH], "counts": RUNS}, (0, 0, 1, 1))},
        {"labels/a.txt": "1 0.5 0.4 0.5 0.4\n\n", "data.yaml": "names: [dog, cat]"},
        {"data.yaml": "names: {4: cat}", "labels/a.txt": "4 0.5 0.4 0.5 0.4"},
        {"images/a.txt": "0 .25 .2 .749 .2 .749 .599 .25 .599", "images/classes.txt": "cat\n"},
    ],
)
def test_every_format_gives_the_same_pixels(load, files):
    samples = load(files)
    ((label, mask),) = drawn(samples)
    assert samples.labels == [label] == ["cat"]
    assert np.array_equal(mask, OBJECT)


def test_compressed_runs_and_the_choice_of_boxes(load, monkeypatch):
    from pycocotools.mask import encode

    counts = encode(np.asfortranarray(OBJECT, np.uint8))["counts"].decode()
    files = {"a.json": instances({"size": [HEIGHT, WIDTH], "counts": counts}, (0, 0, 3, 2))}
    assert np.array_equal(drawn(load(files))[0][1], OBJECT)
    monkeypatch.setattr(coco, "find_spec", lambda name: None)
    assert drawn(load(files, boxes=True))[0][1].sum() == 6
    with pytest.raises(xk.XaikitError, match="pip install pycocotools"):
        load(files)


def picture(inside, outside, border=None, palette=None):
    values = np.where(OBJECT[..., None], inside, outside).squeeze().astype(np.uint8)
    if border is not None:
        values[1, 5:15] = border
    image = Image.fromarray(values)
    if palette:
        image.putpalette(palette)
    return image


COLOURS = [value for index in range(256) for value in (index, 0, index // 2)]


@pytest.mark.parametrize("name", ["masks/a.png", "masks/a_segmentation.png", "images/a_mask.png"])
@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(OBJECT),
        Image.fromarray(OBJECT.astype(np.uint16) * 65535),
        picture(1, 0),
        picture(255, 0).resize((40, 20), Image.Resampling.NEAREST),
        picture(1, 2, border=3),
        picture(255, 0, border=128),
        picture(12, 0, border=255),
        picture(12, 0, border=255, palette=COLOURS),
        picture(0, 1, palette=[255, 255, 255, 0, 0, 0]),
        picture((128, 0, 0), (0, 0, 0)),
        picture((0, 0, 0, 255), (255, 255, 255, 0)),
    ],
)
def test_every_kind_of_mask(load, name, mask):
    ((label, found),) = drawn(load({name: mask}))
    assert label is None
    assert np.array_equal(found, OBJECT)


def test_a_mask_saved_as_jpeg(load):
    assert np.array_equal(drawn(load({"masks/a.jpg": picture(255, 0)}))[0][1], OBJECT)


def test_mask_values_are_classes_once_they_are_named(load):
    samples = load({"masks/a.png": picture(12, 0, border=9, palette=COLOURS)}, classes="voc")
    assert [(label, mask.sum()) for label, mask in drawn(samples)] == [("dog", 40), ("chair", 10)]


def test_yolo_numbers_are_never_taken_for_the_models(load):
    files = {"labels/a.txt": "0 .1 .1 .1 .1\n1 .5 .5 .5 .5"}
    assert load(files).labels == ["class 1"]  # the larger object
    assert load(files, label_map={0: 281}).labels.tolist() == [281]
    with pytest.warns(UserWarning, match="number the classes differently"):
        assert load(files | {"a.yaml": "names: [x, y]", "b.yml": "names: [y]"}).labels == [
            "class 1"
        ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"voc/a.xml": voc(width=40)}, "annotated at 40 x 10"),
        ({"voc/a.xml": voc(box="<xmin>1</xmin>")}, "a.xml as Pascal VOC: it lacks 'ymin'"),
        ({"voc/a.xml": "<annotation>"}, "a.xml as Pascal VOC"),
        ({"labels/a.txt": "0 10 4 10 4"}, "outside its 20 x 10 picture"),
        ({"labels/a.txt": "0 .5 .5"}, "line 1 is neither"),
        ({"a.json": instances([[0, 0, 900, 0, 900, 5]])}, "outside"),
        ({"a.json": instances({"size": [HEIGHT, WIDTH], "counts": [5]})}, "do not fill"),
        ({"masks/a.png": Image.new("L", (10, 20))}, "mask is 10 x 20"),
        ({"masks/a.png": "text"}, "Cannot read the image"),
    ],
)
def test_a_bad_annotation_is_named_at_once_and_when_read(load, files, cause):
    with pytest.warns(UserWarning, match=cause):
        samples = load(files)
    with pytest.raises(xk.XaikitError, match=cause):
        drawn(samples)


HEADER = "image,label,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.csv": ""}, "no heading"),
        ({"a.csv": "a.png,cat,5,2,15,6"}, "no heading"),
        ({"a.csv": HEADER}, "of which there are none"),
        ({"a.csv": HEADER + "b.png,cat,5,2,15,6"}, "matched by file name"),
        ({"a.csv": "image,label,xmin,ymin,xmax\na.png,cat,5,2,15"}, "has the columns"),
        ({"a.csv": "image,label,bbox\na.png,cat,5 2 15 6"}, "has the columns"),
        ({"a.csv": "image,label,Label\na.png,cat,dog"}, "two columns"),
        ({"a.csv": HEADER + "\na.png,cat,5,2,#REF!,6"}, "line 3: xmax is '#REF!'"),
        ({"a.csv": HEADER + 'a.png,cat,5,2,"1,500",6'}, "thousands or a decimal"),
        ({"a.csv": HEADER + "a.png,cat,5,2,15,5,6"}, "more cells than headings"),
        ({"a.csv": HEADER + "a.png,cat,5,2,3,4"}, "ends before it starts"),
        ({"a.csv": HEADER + ",cat,5,2,15,6"}, "name is missing"),
        ({"a.csv": HEADER + 'a.png,"cat,5,2,15,6\na.png,cat,5,2,15,6'}, "quote is not closed"),
        ({"a.xlsx": "PK"}, "Save the sheet as CSV"),
        ({"a.json": "{}"}, "lacks 'categories'"),
        ({"both/a.xml": voc(), "both/a.txt": ""}, "one kind"),
    ],
)
def test_a_file_that_cannot_be_understood_gets_its_cause(load, files, cause):
    with pytest.raises(xk.XaikitError, match=cause):
        load(files)


def test_a_column_that_may_hold_the_labels_is_not_passed_over_in_silence(load):
    with pytest.warns(UserWarning, match="gives no label.*diagnosis"):
        load({"a.csv": "image,diagnosis,xmin,ymin,xmax,ymax\na.png,cat,5,2,15,6"})


ROW = "café.jpg,tiger cat,5,2,15.5,1600\n"
CLEAN = HEADER + ROW


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace("15.5", "15,5")).encode("cp1252"),
        f"Boxes, first image set\n\n{HEADER},,,,,\n{ROW}{HEADER}Total,,5,2,15.5,1600".encode(),
        f",Image , LABEL,X min (px),y_min,x-max,yMax,,\n0,{ROW.replace(',', ' , ')}".encode(),
        CLEAN.replace(" ", "\xa0").replace("1600", "1\xa0600").encode(),
    ],
)
def test_a_table_survives_spreadsheets(tmp_path, data):
    (path := tmp_path / "boxes.csv").write_bytes(data)
    entry = Sample(path, "tiger cat", (Box(5, 2, 15.5, 1600, "tiger cat"),))
    assert read_table(path)[0] == {"café.jpg": entry}


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(path := tmp_path / "boxes.csv", "wb") as file:
        file.truncate(common.MAX_BYTES + 1)
    with pytest.raises(xk.XaikitError, match="limit of 1,000 MB"):
        read_table(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("images", "annotations", "count", "with_mask"),
    [
        ("imagenet/images", "imagenet/LOC_val_solution.csv", 200, 200),
        ("coco/val2017", "coco/annotations/instances_val2017.json", 50, 48),
        ("voc/JPEGImages", "voc/Annotations", 31, 31),
        ("voc/JPEGImages", "voc/SegmentationClass", 31, 3),
        ("voc/JPEGImages", "voc/SegmentationObject", 31, 1),
        ("yolo/images", "yolo/config.yaml", 20, 20),
        ("pets/images", "pets/annotations/trimaps", 5, 5),
        ("pets/images", "pets/annotations/xmls", 5, 5),
    ],
)
def test_real_data_sets_load(reference, images, annotations, count, with_mask):
    masks = xk.load_samples(reference / images, reference / annotations).masks
    assert (len(masks), masks.flatten(1).any(1).sum()) == (count, with_mask)


@pytest.mark.slow
def test_real_coco_masks_equal_pycocotools(reference):
    from pycocotools.coco import COCO

    truth = COCO(path := reference / "coco/annotations/instances_val2017.json")
    samples = xk.load_samples(reference / "coco/val2017", path)
    for name, sample in zip(samples.names, samples.items(), strict=True):
        expected = sum(truth.annToMask(item) for item in truth.imgToAnns[int(name)])
        assert np.array_equal(sum(sample.draw(*sample.size)), expected)


@pytest.mark.slow
def test_real_masks_lie_in_the_boxes_of_another_format(reference):
    yolo, names = reference / "yolo", ["2007_000039", "2007_000063", "2007_000346"]
    photos = [reference / f"voc/JPEGImages/{name}.jpg" for name in names]
    pairs = [
        (
            xk.load_samples(yolo / "images", yolo / "labels_seg", classes=yolo / "config_seg.yaml"),
            xk.load_samples(yolo / "images", yolo / "config.yaml"),
        ),
        (
            xk.load_samples(photos, reference / "voc/SegmentationClass", classes="voc"),
            xk.load_samples(photos, reference / "voc/Annotations"),
        ),
    ]
    for masked, boxed in pairs:
        for one, other in zip(masked.items(), boxed.items(), strict=True):
            masks, boxes = (
                sum(mask for label, mask in x.read((3, 224, 224))[1] if label == one.label) > 0
                for x in (one, other)
            )
            assert (masks & boxes).sum() > 0.95 * masks.sum()


@pytest.mark.parametrize("classes", [{"dog": 0, "cat": 1}, {0: "dog", 1: "cat"}, ["dog", "cat"]])
def test_class_names_as_a_dict_either_way_round(load, classes):
    assert load({"labels/a.txt": "1 0.5 0.4 0.5 0.4"}, classes=classes).labels == ["cat"]
