"""Videos on their way to the engine: sampled, timed and resized as by transformers' processor, or refused."""

import base64
import json
import subprocess
import sys
from dataclasses import replace
from threading import Event

import numpy as np
import pytest

from jgdn.checkpoint.vision_settings import read_vision_config
from jgdn.errors import RequestError
from jgdn.model.config import SHAPES
from jgdn.model.vision_config import VideoConfig, VisionConfig
from jgdn.text import images, video_files
from jgdn.text.image_options import most_media, processor_settings
from jgdn.text.images import ImageReader
from jgdn.text.tokenizer import Tokenizer
from jgdn.text.video_resize import resized
from tests.checkpoints import write_tokenizer
from tests.pictures import PAD, SETTINGS, VIDEO_PAD, VIDEO_SETTINGS, add_image_files, data_url, file_of, picture
from tests.videos import encoded, frames, processed, watching

VIDEO = VideoConfig().with_settings(VIDEO_SETTINGS, "settings")
SMALL = VisionConfig(patch_size=4, image_token_id=PAD, video_token_id=VIDEO_PAD, video=VIDEO).with_bounds(SETTINGS, "")
FRAMES = frames(37)
MP4 = encoded(FRAMES)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    add_image_files(folder, SETTINGS)
    return Tokenizer(folder)


def read(tokenizer, video, reader=None, salt=None, **settings):
    """The prompt's ids, and its pairs of frames."""
    chat = (reader or ImageReader(SMALL)).chat(tokenizer, watching(video), {}, settings)
    return chat.ids.tolist(), [image for _, image in chat.decode_images(salt, Event()).placed]


def summary(tokenizer, video, **settings):
    ids, pairs = read(tokenizer, video, **settings)
    return ids, [pair.digest for pair in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("video", "settings"),
    [
        (MP4, {}),
        (MP4, {"fps": 5.0}),
        (MP4, {"fps": 9, "max_frames": 5}),
        (MP4, {"do_sample_frames": False}),
        (MP4, {"cap_pixels_per_frame": True, "max_video_tokens": 9}),
        (MP4, {"size": {"shortest_edge": 60_000, "longest_edge": 90_000}}),
        (encoded(FRAMES, "avi", "mpeg4", 7), {}),
        (FRAMES, {}),
        (FRAMES, {"video_metadata": [{"fps": 3.0, "total_num_frames": 37}]}),
        (frames(3, 100, 6), {}),
    ],
    ids=range(10),
)
def test_ids_and_pixels_are_those_of_transformers_processor(tokenizer, tmp_path, video, settings):
    pytest.importorskip("torch")
    if isinstance(video, bytes):
        (tmp_path / "video").write_bytes(video)
        video = tmp_path / "video"
    want_ids, want = processed(tokenizer.folder, watching(video), do_rescale=False, do_normalize=False, **settings)
    ids, pairs = read(tokenizer, video, **settings)
    assert ids == want_ids and want["video_grid_thw"].tolist() == [
        [len(pairs), 2 * pairs[0].rows, 2 * pairs[0].columns]
    ]
    patches = np.concatenate([pair.patches for pair in pairs]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(patches.reshape(len(patches), -1), want["pixel_values_videos"])


@pytest.mark.slow
def test_resizing_equals_pytorchs():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    for old, new in [((1080, 1920), (128, 224)), ((480, 640), (480, 608)), *rng.integers(2, 200, (40, 2, 2)).tolist()]:
        pixels = rng.integers(256, size=(*old, 3), dtype=np.uint8)
        want = torch.nn.functional.interpolate(
            torch.tensor(pixels).permute(2, 0, 1)[None], new, mode="bicubic", antialias=True
        )
        np.testing.assert_array_equal(resized(pixels, *new), want[0].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("webm", "libvpx"),
        ("webm", "libvpx-vp9"),
        ("matroska", "libx265"),
        ("mp4", "libsvtav1"),
        ("mov", "mjpeg"),
        ("gif", "gif"),
    ],
)
def test_every_format_gives_the_same_frames(tokenizer, format, codec):
    """WebM and MKV do not say how many frames they have."""
    pictures = frames(12, 64, 64)
    ids, pairs = read(tokenizer, encoded(pictures, format, codec))
    want_ids, want = read(tokenizer, pictures, video_metadata={"fps": 10})
    colours = [[pair.patches.reshape(-1, 2, 16, 3).mean((0, 2)) for pair in each] for each in (pairs, want)]
    assert ids == want_ids and np.abs(np.subtract(*colours)).max() < 8


def test_a_phones_rotation_is_applied(tokenizer):
    pictures = frames(2, 64, 32)
    for each in pictures:
        each.paste("white", (32, 0, 64, 32))
    (pair,) = read(tokenizer, encoded(pictures, rotation=90))[1]  # anticlockwise, so the right half goes on top
    top, bottom = np.split(pair.patches, 2)
    assert (pair.rows, pair.columns) == (8, 4) and top.mean() > 245 > 200 > bottom.mean()


def test_each_spelling_of_frames(tokenizer):
    five = FRAMES[:5]
    files, array = [file_of(each) for each in five], np.stack(five)
    listed = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    want = summary(tokenizer, five, do_sample_frames=False)
    assert summary(tokenizer, files) == summary(tokenizer, [*map(data_url, files)]) == want != summary(tokenizer, five)
    assert summary(tokenizer, array) == summary(tokenizer, array.transpose(0, 3, 1, 2)) == summary(tokenizer, five)
    assert summary(tokenizer, listed) == summary(tokenizer, files, video_metadata={"fps": 1})
    timed = processor_settings({"media_io_kwargs": {"video": {"fps": 10, "frames_indices": [0, 10, 20, 40, 90]}}})
    text = tokenizer.decode(read(tokenizer, listed, **timed)[0])
    assert all(f"<{seconds} seconds>" in text for seconds in (0.5, 3.0, 9.0))
    assert len(read(tokenizer, five[:1])[1]) == 1 and len(read(tokenizer, MP4, num_frames=80)[1]) == 40


def test_frames_shrink_to_the_room_that_the_engine_keeps(tokenizer):
    reader = ImageReader(replace(SMALL, video=VideoConfig()))
    assert [pair.tokens for pair in read(tokenizer, frames(2, 400, 400), reader)[1]] == [SMALL.most_tokens]


@pytest.mark.parametrize("split", [True, False])
def test_the_tags_of_a_video_in_a_message_stay_text(tokenizer, split):
    messages = watching(FRAMES[:2], text="<|vision_start|><|video_pad|><|vision_end|>")
    chat = ImageReader(SMALL).chat(tokenizer, messages, {"split_special_tokens": split})
    assert chat.ids.tolist().count(VIDEO_PAD) == read(tokenizer, FRAMES[:2])[0].count(VIDEO_PAD)


def test_a_playlist_or_a_path_as_text_opens_nothing(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.mp4").write_bytes(MP4)
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nfile:{tmp_path}/secret.mp4\n#EXT-X-ENDLIST\n"
    for playlist in ("ffconcat version 1.0\nfile secret.mp4\n", hls):
        with pytest.raises(RequestError, match="is not an MP4"):
            read(tokenizer, playlist.encode())
    for text in (f"{tmp_path}/secret.mp4", [f"{tmp_path}/secret.mp4"]):
        with pytest.raises(RequestError, match="allowed-local-media-path"):
            read(tokenizer, text)
    assert read(tokenizer, "secret.mp4", ImageReader(SMALL, folder=tmp_path))[0] == read(tokenizer, MP4)[0]


@pytest.mark.parametrize(
    ("video", "settings", "why"),
    [
        (b"", {}, "is not an MP4"),
        (MP4[:-900], {}, "no video track"),
        (encoded(FRAMES, "avi", "ffv1"), {}, "codec is not"),
        ([picture(1, 201)], {}, "200 times"),
        (5, {}, "a video must be"),
        ([], {}, "from 1 to"),
        ([picture(8, 8), picture(9, 8)], {}, r"video\[1\]: .* one size"),
        (np.zeros((2, 8, 8, 3)), {}, "must be uint8"),
        (FRAMES, {"video_metadata": {"frames_indices": [1]}}, "1 entries for 37 frames"),
        (MP4, {"fps": 0}, "mm_processor_kwargs.fps"),
        (MP4, {"videos_kwargs": {"do_resize": False}}, "'do_resize' is not supported"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_refused_with_its_cause(tokenizer, video, settings, why):
    with pytest.raises(RequestError, match=why):
        read(tokenizer, video, **settings)


@pytest.mark.parametrize("file", [MP4, encoded(FRAMES[:9], "webm", "libvpx")], ids=["mp4", "webm"])
def test_a_damaged_file_is_read_or_refused(tokenizer, file):
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(30):
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[rng.integers(-700, 700, 6)] = rng.integers(256, size=6)
        try:
            read(tokenizer, damaged.tobytes())
        except RequestError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize(
    ("module", "limit", "value", "why"),
    [
        (video_files, "MAX_FRAME_PIXELS", 3499, r"content\[1\]: the video's frames have more"),
        (video_files, "MAX_FILE_FRAMES", 36, "more than 36 frames"),
        (images, "MAX_VIDEO_PIXELS", 37 * 3500, r"content\[2\]: .* pixels in all frames"),
        (images, "MAX_FRAMES", 8, r"content\[2\]: .* 8 frames in all"),
        (images, "VIDEO_SECONDS", 0, "within 0 seconds"),
    ],
)
def test_limits_hold_before_any_frame_is_decoded(tokenizer, monkeypatch, module, limit, value, why):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(RequestError, match=why):
        ImageReader(SMALL).chat(tokenizer, watching(MP4, MP4), {})


def test_videos_have_a_count_of_their_own(tokenizer):
    with pytest.raises(RequestError, match=r"content\[2\]: .* 1 videos at most"):
        ImageReader(SMALL, most_images=0, most_videos=1).chat(tokenizer, watching(MP4, MP4), {})
    limits = {}, {"image": 0}, {"image": 0, "video": {"count": 2, "num_frames": 32}}, {"video": 0}
    assert [*map(most_media, limits)] == [(999, 999), (0, 0), (0, 2), (999, 0)]


def test_decoding_stops_when_the_client_leaves(tokenizer, monkeypatch):
    left, decoded, frames_of = Event(), [], video_files.frames_of

    def watched(*arguments):
        for frame in frames_of(*arguments):
            decoded.append(frame)
            if len(decoded) == 3:
                left.set()
            yield frame

    monkeypatch.setattr(video_files, "frames_of", watched)
    with pytest.raises(RequestError, match="cancelled"):
        ImageReader(SMALL).chat(tokenizer, watching(MP4), {}).decode_images(None, left)
    assert len(decoded) == 3


def test_a_file_is_decoded_once_for_each_salt_and_sampling(tokenizer):
    reader = ImageReader(SMALL)
    first, *others = (
        read(tokenizer, MP4, reader, salt, fps=fps)[1][0] for salt, fps in [("a", 2), ("a", 2), ("b", 2), ("a", 3)]
    )
    assert [other is first for other in others] == [True, False, False]


def test_a_checkpoints_video_settings(tmp_path):
    def video_of(file, values):
        (tmp_path / file).write_text(json.dumps(values))
        return read_vision_config(tmp_path, SHAPES["27B"], None).video

    assert video_of("config.json", {"vision_config": {"depth": 1}}) == VideoConfig()
    own = video_of(
        "video_preprocessor_config.json", {"fps": 4, "size": {"longest_edge": 9000}, "do_sample_frames": True}
    )
    assert own == VideoConfig(fps=4, max_pixels=9000)
    assert video_of("processor_config.json", {"video_processor": {"max_frames": 8}}) == VideoConfig(max_frames=8)
    assert "normalised as an image's" in video_of("processor_config.json", {"video_processor": {"image_std": [1] * 3}})


@pytest.mark.slow
def test_pyav_is_not_imported_until_a_video_comes():
    subprocess.run([sys.executable, "-c", "import sys, serve.service; assert 'av' not in sys.modules"], check=True)
