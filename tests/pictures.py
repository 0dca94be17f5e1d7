"""Images to ask about, in the forms that callers give them, and the files that let a test checkpoint take them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import tokenizers
from PIL import Image

TAGS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
VIDEO_TAGS = [TAGS[0], "<|video_pad|>", TAGS[2]]
START, PAD, END, VIDEO_PAD = 263, 264, 265, 266
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '" + "".join(TAGS) + "' if 'image' in part else "
    "'" + "".join(VIDEO_TAGS) + "' if 'video' in part else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{# <tool_call> #}"
)
# A token is 8 pixels square, and an image has 4 to 256 of them. No channel is scaled as another is.
SETTINGS = {
    "size": {"shortest_edge": 256, "longest_edge": 16_384},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}
VIDEO_SETTINGS = SETTINGS | {"size": {"shortest_edge": 512, "longest_edge": 20_000}}  # for all the frames together


def add_image_files(folder: Path, settings) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*TAGS, VIDEO_TAGS[1]])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(settings | {"size": VIDEO_SETTINGS["size"]}))


def picture(width, height, seed=0):
    """Noise on a colour of its own. Noise alone would look the same to a model whatever its seed."""
    rng = np.random.default_rng([seed, width, height])
    return Image.fromarray((rng.integers(128, size=(height, width, 3)) + rng.integers(128, size=3)).astype(np.uint8))


def file_of(image, format="PNG", **how):
    image.save(file := io.BytesIO(), format, **how)
    return file.getvalue()


def data_url(image, media_type="image/png"):
    return (
        f"data:{media_type};base64,{base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()}"
    )


def user(*pieces):
    return {"role": "user", "content": [p if isinstance(p, str) else {"type": "image", "image": p} for p in pieces]}
