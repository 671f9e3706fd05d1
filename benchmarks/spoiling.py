"""Ways in which people spoil a photo. None shares code with the training's augmentation."""

import io

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter


def blurred(share):
    return lambda photo: photo.filter(ImageFilter.GaussianBlur(share * min(photo.size)))


def shrunk(short_side):
    def shrink(photo):
        size = [round(side * short_side / min(photo.size)) for side in photo.size]
        return photo.resize(size, Image.Resampling.LANCZOS)

    return shrink


def exposed(factor):
    return lambda photo: ImageEnhance.Brightness(photo).enhance(factor)


def in_dark_circle(photo):
    window = Image.new("L", photo.size)
    centre = photo.width / 2, photo.height / 2
    ImageDraw.Draw(window).circle(centre, 0.48 * min(photo.size), fill=255)
    return Image.composite(photo, Image.new("RGB", photo.size), window)


def under_warm_light(photo):
    return photo.convert("RGB", (1.1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.85, 0))


def as_jpeg(photo, quality=90):
    buffer = io.BytesIO()
    photo.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


SPOILINGS = {
    "blurred by 0.3% of the side": blurred(0.003),
    "blurred by 1%": blurred(0.01),
    "shrunk to 64 pixels": shrunk(64),
    "shrunk to 160 pixels": shrunk(160),
    "in a dark circle": in_dark_circle,
    "half as bright": exposed(0.5),
    "a quarter as bright": exposed(0.25),
    "1.5 times as bright": exposed(1.5),
    "2.5 times as bright": exposed(2.5),
    "under warm light": under_warm_light,
    "at JPEG quality 20": lambda photo: Image.open(io.BytesIO(as_jpeg(photo, 20))),
}
