import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter


def photo(seed, shape_seed=None, vignette=False):
    """A blotchy lesion on textured skin. One `shape_seed` gives one outline on other skin."""
    shape = np.random.default_rng([0, seed if shape_seed is None else shape_seed])
    radius = np.hypot(*np.mgrid[-90:90, -120:120])
    blotches = np.asarray(
        Image.fromarray(shape.normal(size=(9, 12)).astype("f4")).resize((240, 180))
    )
    texture = gaussian_filter(np.random.default_rng([1, seed]).normal(size=radius.shape), 2)
    gray = 170 - 70 * (radius < 50) + 12 * blotches + 60 * texture
    gray *= radius < (80 if vignette else 999)
    return Image.fromarray((gray[..., None] * [1, 0.8, 0.7]).clip(0, 255).astype("u1"))
