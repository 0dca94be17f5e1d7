"""Images to ask about, in the forms that callers give them."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng([seed, width, height]).integers(256, size=(height, width, 3), dtype="u1")
    )


def file_of(image, format="PNG", **how):
    image.save(file := io.BytesIO(), format, **how)
    return file.getvalue()


def data_url(image, media_type="image/png"):
    return (
        f"data:{media_type};base64,{base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()}"
    )


def user(*pieces):
    return {"role": "user", "content": [p if isinstance(p, str) else {"type": "image", "image": p} for p in pieces]}
