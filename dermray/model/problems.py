"""What spoils a photo for diagnosis. It is read from the pixels, so every model reports it."""

from dermray.images.decoding import Photo

_FEWEST_PIXELS = 128  # on the short side


def find_problems(photo: Photo) -> list[str]:
    return ["too small"] if min(photo.size) < _FEWEST_PIXELS else []
