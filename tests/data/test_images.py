import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from relode.data import images as module
from relode.data.images import read_images, shapes, write_masks
from relode.errors import InputError

GREY = np.arange(30, dtype=np.uint8).reshape(5, 6)
COLOUR = np.dstack([GREY, GREY + 1, GREY + 2])
MASK = np.where(GREY > 9, 255, 0).astype(np.uint8)


def fill(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content) if isinstance(content, bytes) else Image.fromarray(content).save(path)
    return folder


def test_shapes_have_their_stated_values_under_unit_noise():
    images = shapes(100, np.random.default_rng(0))
    assert images.pixels.shape == (100, 1, 32, 32)
    assert images.classes == ["background", "disc", "rectangle"]
    for index, value in enumerate([0, 1, -1]):
        pixels = images.pixels[:, 0][images.targets == index]
        assert (pixels.mean(), pixels.std()) == pytest.approx((value, 1), abs=0.03)
    areas = (images.targets > 0).sum(axis=(1, 2))
    assert 45 <= areas.min() < areas.max() <= 3 * 17**2
    np.testing.assert_array_equal(images.pixels, shapes(100, np.random.default_rng(0)).pixels)


def test_class_folders_are_read_in_natural_order_without_clutter(tmp_path):
    pictures = {"dog/10.png": GREY, "dog/2.PNG": COLOUR, "cat/1.bmp": GREY}
    clutter = {"cat/Thumbs.db": b"x", "cat/._1.png": b"x", ".cache/1.png": GREY, "cat/notes.txt": b"x"}
    images = read_images(fill(tmp_path, pictures | clutter))
    assert images.names == ["cat/1.bmp", "dog/2.PNG", "dog/10.png"]
    assert (images.classes, images.targets.tolist()) == (["cat", "dog"], [0, 1, 1])
    np.testing.assert_array_equal(images.pixels[:2], [[GREY] * 3, [GREY, GREY + 1, GREY + 2]])
    assert len(images.notes) == 2


def test_unlabelled_pictures_keep_their_own_values(tmp_path):
    deep = GREY.astype(np.uint16) * 2000
    fill(tmp_path, {"images/a.png": deep, "masks/a.png": MASK})
    for path in (tmp_path, tmp_path / "images", tmp_path / "images/a.png"):
        images = read_images(path, labelled=False)
        assert (images.names, images.targets) == (["a.png"], None)
        np.testing.assert_array_equal(images.pixels, [[deep]])


@pytest.mark.parametrize(
    ("mask", "classes"),
    [
        (MASK, ["0", "255"]),
        (MASK.astype(np.uint16) * 4, ["0", "1020"]),
        (np.dstack([MASK, 0 * MASK, MASK // 2]), ["#000000", "#ff007f"]),
    ],
)
def test_masks_are_written_back_in_their_own_values_or_colours(tmp_path, mask, classes):
    images = read_images(fill(tmp_path, {"images/a.1.bmp": COLOUR, "masks/a.1.png": mask}))
    assert images.classes == classes
    np.testing.assert_array_equal(images.targets, [GREY > 9])
    write_masks(tmp_path / "out", images.targets, images.classes, images.names)
    with Image.open(tmp_path / "out/a.1.png") as written:
        np.testing.assert_array_equal(written, mask)


def test_a_drawing_on_a_transparent_ground_is_read_on_white(tmp_path):
    fill(tmp_path, {"a.png": np.dstack([0 * COLOUR, MASK])})
    np.testing.assert_array_equal(read_images(tmp_path, labelled=False).pixels, [[255 - MASK] * 3])


def test_pictures_that_share_a_stem_get_masks_of_their_own(tmp_path):
    write_masks(tmp_path, np.zeros((2, 3, 3), int), ["sky", "sea"], ["a.jpg", "a.bmp"])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.bmp.png", "a.jpg.png"]


BLURRED = np.arange(100, dtype=np.uint8).reshape(10, 10)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/1.png": GREY, "b/2.png": GREY.T}, r"2\.png is 5 × 6 pixels, but .*1\.png is 6 × 5"),
        ({"a/1.png": GREY, "b/2.png": b"broken"}, r"2\.png is not a readable"),
        ({"a/1.png": GREY, "b/2.txt": b""}, "b holds no pictures"),
        ({"a/1.tif": np.float32(GREY), "b/2.tif": np.full((5, 6), np.nan, "f")}, r"b/2\.tif .* NaN"),
        ({"1.png": GREY}, "subfolder"),
        ({"train/a/1.png": GREY, "test/a/1.png": GREY}, "splits"),
        ({"images/1.png": GREY, "masks/2.png": MASK}, r"1\.png has no mask"),
        ({"images/1.png": GREY, "masks/1.png": MASK.T}, r"masks/1\.png is 5 × 6"),
        ({"images/1.png": BLURRED, "masks/1.png": BLURRED}, r"masks/1\.png .*anti-aliasing"),
    ],
)
def test_a_faulty_folder_is_refused_by_file(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_images(fill(tmp_path, files))


@pytest.mark.parametrize("keys", [("images", "labels"), ("X", "y"), ("images", "target")])
@pytest.mark.parametrize("picture", [COLOUR, COLOUR.transpose(2, 0, 1)])
def test_an_npz_may_have_channels_first_or_last(tmp_path, keys, picture):
    np.savez(tmp_path / "set.npz", **{keys[0]: [picture] * 3, keys[1]: [[10], [2], [10]]})
    images = read_images(tmp_path / "set.npz")
    np.testing.assert_array_equal(images.pixels, [[GREY, GREY + 1, GREY + 2]] * 3)
    assert (images.classes, images.targets.tolist()) == (["2", "10"], [1, 0, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": [GREY]}, "no array 'labels'"),
        ({"images": GREY, "labels": [0]}, r"shape \(5, 6\)"),
        ({"images": [GREY], "labels": [0, 1]}, r"shape \(2,\)"),
        ({"images": [GREY] * 2, "labels": [0, np.nan]}, "Picture 1 .*'nan'"),
        ({"images": [GREY], "masks": [MASK / 510]}, "Mask 0 .* whole numbers"),
        ({"images": [GREY], "labels": np.array(["a"], object)}, "Python objects"),
    ],
)
def test_a_faulty_npz_is_refused_with_the_cause(tmp_path, content, message):
    np.savez(tmp_path / "set.npz", **content)
    with pytest.raises(InputError, match=message):
        read_images(tmp_path / "set.npz")


def test_too_many_pixels_are_refused_before_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_VALUES", 50)
    np.savez(tmp_path / "set.npz", images=[GREY] * 2, labels=["a", "b"])
    for path in (tmp_path / "set.npz", fill(tmp_path, {"a/1.png": GREY, "b/2.png": b"never opened"})):
        with pytest.raises(InputError, match="too large"):
            read_images(path)


@given(arrays(np.int64, (2, 3, 4), elements=st.integers(-5, 300)))
def test_npz_masks_come_back_in_their_own_labels(tmp_path_factory, masks):
    path = tmp_path_factory.getbasetemp() / "masks.npz"
    np.savez(path, images=np.zeros((2, 3, 4, 5)), masks=masks)
    images = read_images(path)
    assert images.pixels.shape == (2, 5, 3, 4)
    write_masks(path, images.targets, images.classes, images.names)
    with np.load(path) as written:
        np.testing.assert_array_equal(written["masks"], masks)
