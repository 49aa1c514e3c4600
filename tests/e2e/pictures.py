"""Drawings, and the parts of a message that carry them."""

import base64
import io

from PIL import Image, ImageDraw


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def shape(kind, colour):
    picture = Image.new("RGB", (256, 256), "white")
    getattr(ImageDraw.Draw(picture), kind)((48, 48, 208, 208), fill=colour)
    return picture


RED_CIRCLE = saved(shape("ellipse", "red"))
BLUE_SQUARE = saved(shape("rectangle", "blue"), "JPEG")


def image(source):
    url = source if isinstance(source, str) else "data:image/png;base64," + base64.b64encode(source).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}
