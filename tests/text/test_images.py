"""Image files as people have them, and chats that hold them."""

import base64
import struct
import zlib
from threading import Event

import numpy as np
import pytest
from PIL import Image

from jgdn.errors import RequestError
from jgdn.model.vision_config import VisionConfig
from jgdn.text import image_files, images
from jgdn.text.image_files import MAX_FILE_BYTES, MAX_PIXELS, decode, file_of, token_grid
from jgdn.text.images import ImageReader
from jgdn.text.tokenizer import Tokenizer
from tests import pictures
from tests.checkpoints import write_tokenizer
from tests.pictures import END, PAD, SETTINGS, START, TAGS, data_url, picture, user
from tests.pictures import file_of as saved
from tests.serve.scripted import seeing_engine

PUBLISHED = VisionConfig()
SMALL = VisionConfig(patch_size=4, image_token_id=PAD).with_bounds(SETTINGS, "settings")
COLOURS = np.array([[255, 0, 0], [0, 128, 255], [255, 255, 255], [0, 0, 0]], np.uint8)
INDICES = np.array([[0, 1, 2], [3, 2, 1]], np.uint8).repeat(16, 0).repeat(16, 1)
CLEAN, GREY = Image.fromarray(COLOURS[INDICES]), Image.fromarray(INDICES * 80)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    pictures.add_image_files(folder, SETTINGS)
    return Tokenizer(folder)


def read(value):
    return decode(file_of(value, "it", None), "it", SMALL)


def header_of(width, height):
    """A PNG that promises these pixels and has none."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + zlib.crc32(c).to_bytes(4) for c in chunks
    )


@pytest.mark.parametrize(
    ("size", "tokens"), [((640, 480), 300), ((1920, 1080), 2040), ((1, 1), 64), ((48, 80), 77), ((3000, 16), 110)]
)
def test_patches_are_those_of_transformers_processor(size, tokens):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(min_pixels=65_536, max_pixels=16_777_216, patch_size=16)
    want, got = processor(picture(*size), do_rescale=False, do_normalize=False), decode(picture(*size), "", PUBLISHED)
    assert want["image_grid_thw"].tolist() == [[1, 2 * got.rows, 2 * got.columns]]
    assert got.tokens == tokens
    np.testing.assert_array_equal(
        got.patches.transpose(0, 3, 1, 2), want["pixel_values"].reshape(-1, 3, 2, 16, 16)[:, :, 0]
    )


def palette(**how):
    image = Image.fromarray(INDICES, "P")
    image.putpalette(np.where(np.arange(4)[:, None] == how.get("transparency"), 0, COLOURS).astype("u1").tobytes())
    return saved(image, **how)


def turned(orientation, undo, format="PNG", **how):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(CLEAN.transpose(undo), format, exif=exif, **how)


CLEAR_BLACK = Image.fromarray(np.where(INDICES[..., None] == 2, 0, np.array(CLEAN.convert("RGBA"))).astype("u1"))
SAME = {
    "png": saved(CLEAN),
    "bmp": saved(CLEAN, "BMP"),
    "webp": saved(CLEAN, "WEBP", lossless=True),
    "gif": saved(CLEAN, "GIF"),
    "animated": saved(CLEAN, "GIF", save_all=True, append_images=[GREY]),
    "palette": palette(),
    "clear png palette": palette(transparency=2),
    "clear gif palette": palette(format="GIF", transparency=2),
    "clear black": saved(CLEAR_BLACK),
    "clear webp": saved(CLEAR_BLACK, "WEBP", lossless=True),
    "cmyk in memory": CLEAN.convert("CMYK"),
    "turned": turned(6, Image.Transpose.ROTATE_90),
    "mirrored": turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
    "damaged exif": saved(CLEAN, exif=b"Exif\0\0nonsense"),
    "wrong media type": data_url(CLEAN, "image/jpeg"),
    "no media type": data_url(CLEAN, ""),
    "wrapped base64": "data:image/png;base64," + base64.encodebytes(saved(CLEAN)).decode(),
    "url-safe base64": "DATA:image/png;BASE64," + base64.urlsafe_b64encode(saved(CLEAN)).decode().rstrip("="),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_gives_what_a_clean_one_does(form):
    assert read(SAME[form]).digest == read(CLEAN).digest != read(GREY).digest


@pytest.mark.parametrize("image", [GREY, GREY.convert("LA"), Image.fromarray(INDICES.astype(np.uint16) * 80 * 257)])
def test_greyscale_of_any_depth(image):
    assert read(saved(image)).digest == read(GREY.convert("RGB")).digest


def test_jpegs_are_as_close_as_their_loss_allows():
    best = {"quality": 100, "subsampling": 0}
    files = [saved(image, "JPEG", **best) for image in (CLEAN, CLEAN.convert("CMYK"))]
    for file in [*files, turned(8, Image.Transpose.ROTATE_270, "JPEG", progressive=True, **best)]:
        assert np.abs(read(file).patches.astype(int) - read(CLEAN).patches).max() <= 2


@pytest.mark.parametrize(
    "bounds", [{}, {"max_pixels": 65_536}, {"min_pixels": 10**6, "max_pixels": 10**6}, {"max_pixels": 1}]
)
def test_no_shape_has_more_tokens_than_the_engine_has_room_for(bounds):
    config, sides = PUBLISHED.with_bounds(bounds, ""), np.unique(np.geomspace(1, 60_000, 90).astype(int)).tolist()
    tokens = [np.prod(token_grid((width, height), config)) for width in sides for height in sides]
    assert 1 <= min(tokens) <= max(tokens) <= config.most_tokens


def test_a_strip_too_thin_for_the_processor_is_read():
    strip = read(saved(Image.new("RGB", (5000, 1), "red")))
    assert strip.rows == 1 and strip.columns > 200 and (strip.patches == [255, 0, 0]).all()


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (b"", "not a PNG"),
        (b"<svg/>", "not a PNG"),
        (saved(CLEAN, "TIFF"), "not a PNG"),
        (saved(picture(64, 64))[:-200], "damaged"),
        (saved(picture(64, 64), "JPEG")[:-200], "damaged"),
        (saved(picture(64, 64), "WEBP")[:-200], "damaged"),
        (header_of(8193, 8192), f"more than {MAX_PIXELS:,} pixels"),
        (header_of(10**5, 10**5), f"more than {MAX_PIXELS:,} pixels"),
        (bytes(MAX_FILE_BYTES + 1), "larger than 32 MiB"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        ("data:image/png;base64,A", "not valid base64"),
        (__file__, "not under --allowed-local-media-path"),
        (7, "must be a data URL"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_bad_image_is_named(tokenizer, bad, why):
    (message := user(CLEAN, "and"))["content"].append({"type": "image", "image": bad})
    with pytest.raises(RequestError, match=why) as refusal:
        ImageReader(SMALL).chat(tokenizer, [message], {}).decode_images(None, Event())
    assert refusal.value.param == "messages[0].content[2]" and str(refusal.value).startswith(refusal.value.param)


def test_limits_are_checked_before_anything_is_decoded(tokenizer):
    """None of these files could be decoded."""
    large = header_of(8192, 8192)
    assert ImageReader(SMALL).chat(tokenizer, [user(*[large] * 16)], {}).ids.tolist().count(PAD) == 16 * 256
    for reader, count, bounds, why in [
        (ImageReader(SMALL), 17, None, r"content\[16\]: .* pixels in all"),
        (ImageReader(SMALL, most_images=2), 3, None, r"content\[2\]: .* 2 images at most"),
        (ImageReader(SMALL), 1, {"max_pixels": 10**5}, "the engine's own allow 256"),
        (ImageReader(SMALL), 1, {"do_resize": False}, "'do_resize' is not supported"),
        (ImageReader(SMALL), 1, {"max_pixels": "many"}, "mm_processor_kwargs.max_pixels"),
    ]:
        with pytest.raises(RequestError, match=why):
            reader.chat(tokenizer, [user(*[large] * count)], {}, bounds)


@pytest.mark.parametrize("split", [True, False])
def test_placeholder_text_beside_an_image_stays_text(tokenizer, split):
    text = "".join(TAGS)
    result = {"role": "tool", "content": [text, {"type": "image", "image": GREY}]}
    messages = [user(text, "<|image", "_pad|>", CLEAN, text), result]
    chat = ImageReader(SMALL).chat(tokenizer, messages, {"split_special_tokens": split})
    assert [chat.ids.tolist().count(token) for token in (START, PAD, END)] == [2, 48, 2]
    assert bytes(token for token in chat.ids if token < 256).count(b"<|image_pad|>") == 4
    for (first, image), want in zip(chat.decode_images(None, Event()).placed, (CLEAN, GREY), strict=True):
        assert chat.ids[first - 1 : first + 25].tolist() == [START, *[PAD] * 24, END]
        assert image.digest == read(want).digest


def test_images_follow_their_results_into_the_order_of_the_calls(tokenizer):
    calls = {"role": "assistant", "tool_calls": [{"id": id, "name": "look"} for id in "ab"]}
    results = [user(image) | {"role": "tool", "tool_call_id": id} for id, image in (("b", GREY), ("a", CLEAN))]
    placed = ImageReader(SMALL).chat(tokenizer, [user("Look"), calls, *results], {}).decode_images(None, Event()).placed
    assert [image.digest for _, image in placed] == [read(CLEAN).digest, read(GREY).digest]


@pytest.mark.parametrize(
    ("message", "why"),
    [
        (user(CLEAN) | {"role": "system"}, "only be in a user's message or a tool's result"),
        *(({"role": "user", "content": [{"type": kind}]}, f"'{kind}' is not supported") for kind in ("input_audio",)),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}, "File ids are not supported"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tokenizer, message, why):
    with pytest.raises(RequestError, match=why):
        ImageReader(SMALL).chat(tokenizer, [message], {})


def test_a_text_only_model_refuses_an_image(tokenizer):
    with pytest.raises(RequestError, match=r"content\[0\]: content of type 'image' is not supported. .* text only"):
        ImageReader().chat(tokenizer, [user(CLEAN)], {})


def test_a_template_that_drops_an_image_is_found_out(tokenizer):
    blind = Tokenizer(tokenizer.folder, "{% for message in messages %}{{ message.content }}{% endfor %}")
    with pytest.raises(RequestError, match="0 image placeholders for 1 images"):
        ImageReader(SMALL).chat(blind, [user(CLEAN)], {})


def test_a_file_that_comes_again_is_not_decoded_again_while_there_is_room(tokenizer, monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", read(CLEAN).patches.nbytes)
    reader = ImageReader(SMALL)

    def decoded(image, cache_salt=None):
        return reader.chat(tokenizer, [user(saved(image))], {}).decode_images(cache_salt, Event()).placed[0][1]

    first = decoded(CLEAN)
    assert decoded(CLEAN) is first and decoded(GREY) is not first and decoded(CLEAN) is not first
    assert decoded(CLEAN, "ours") is decoded(CLEAN, "ours") is not decoded(CLEAN, "theirs")


@pytest.mark.parametrize("size", [(640, 544), (608, 512), (1056, 992), (640, 520)])
def test_resizing_in_strips_gives_the_pixels_that_pillow_gives(size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(520, 640, 3), dtype=np.uint8))
    np.testing.assert_array_equal(image_files.resized(image, *size, Image.BICUBIC), image.resize(size, Image.BICUBIC))


def test_in_python_only_a_path_object_is_a_path_and_text_needs_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    inside, outside, link = allowed / "a b.png", tmp_path / "secret.png", allowed / "link.png"
    CLEAN.save(inside)
    CLEAN.save(outside)
    link.symlink_to(outside)

    def send(engine, image, key="image"):
        engine.generate([{"role": "user", "content": [{"type": "image", key: image}]}], max_tokens=1)
        return engine.submitted[-1].images.placed[0][1].digest

    with seeing_engine(tmp_path) as closed, seeing_engine(tmp_path, allowed=allowed) as opened:
        assert send(closed, outside) == send(opened, str(inside)) == send(opened, inside.as_uri()) == read(CLEAN).digest
        refused = [str(outside), outside.as_uri(), str(link), f"{allowed}/../secret.png", f"{tmp_path}/absent", "\0"]
        for engine, text in [(closed, str(inside)), (closed, inside.as_uri()), *((opened, text) for text in refused)]:
            for key in ("image", "path", "url", "image_url"):
                with pytest.raises(RequestError, match="not under --allowed-local-media-path"):
                    send(engine, text, key)
