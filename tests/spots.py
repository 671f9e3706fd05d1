"""Photos with a planted spot, and untrained networks whose heads are set to detect it."""

import io

import numpy as np
import torch
from PIL import Image, ImageDraw

from dermray.model.backbone import Backbone
from dermray.model.folder import Model
from dermray.model.head import Head, pack_head
from dermray.model.metadata import MetadataEncoding
from dermray.model.novelty import fit_novelty, with_fair_limit
from dermray.model.spec import Member, ModelSpec, TagThreshold, sha256
from dermray.model.views import standard_views
from dermray.model.weights import pack

SKIN, BLUE, GREEN = (205, 160, 140), (20, 40, 230), (30, 220, 40)


def spotted(blue=None, green=None, size=(240, 180)):
    """Skin with spots, each placed as shares of the width and height."""
    photo = Image.new("RGB", size, SKIN)
    for place, color in [(blue, BLUE), (green, GREEN)]:
        if place:
            ImageDraw.Draw(photo).circle(np.multiply(place, size).tolist(), min(size) / 12, color)
    return photo


def encoded(photo, kind="PNG", **options):
    buffer = io.BytesIO()
    photo.save(buffer, kind, **options)
    return buffer.getvalue()


def spot_model(*names, side=128, classes=("mel", "nv"), tags=("veil",)):
    """The first class stands for blue and the second for green. So do the tags, green first."""
    members, held = [], {}
    for name in names or ["test_vit"]:
        torch.manual_seed(0)
        backbone = Backbone(name, side).eval()
        spec, weights = pack(backbone, backbone.describe(color_constancy=False))

        def embed(photos, backbone=backbone):
            views = np.stack([photo.resize((side, side)) for photo in photos])
            with torch.no_grad():
                return backbone(torch.from_numpy(views))[1].numpy()

        random = np.random.default_rng(0)
        skin, *colors = embed([Image.new("RGB", (8, 8), color) for color in (SKIN, BLUE, GREEN)])
        blue, green = 40 * np.linalg.pinv([*colors, skin]).T[:2]
        rows = np.array([blue, green][: len(classes)] + [green, blue][: len(tags)])
        metadata = MetadataEncoding(fields=("age", "sex", "site"), sites=("posterior torso",))
        head = Head(
            image_weight=rows,
            hidden_weight=random.normal(0, 0.3, (8, metadata.width)),
            hidden_bias=np.zeros(8),
            metadata_weight=random.normal(0, 0.03, (len(rows), 8)),
            bias=np.zeros(len(rows)),
        )
        places = random.uniform(0.3, 0.7, (4, 2, 2)).tolist()
        kinds = [(1, 0), (0, 1), (1, 1)]
        known = embed(
            [spotted(b and x, g and y, (side, side)) for x, y in places for b, g in kinds]
        )
        novelty = with_fair_limit(fit_novelty(known, np.zeros(len(known))), known)
        novelty.variances[:] *= 100  # so that only a very different picture is unfamiliar
        head_file = pack_head(head, novelty)
        member = Member(backbone=spec, metadata=metadata, head_sha256=sha256(head_file))
        members.append(member)
        held |= {spec.weights_file: weights, member.head_file: head_file}
    threshold = TagThreshold(weights=[0] * len(tags), offsets=[0.5] * len(tags)) if tags else None
    spec = ModelSpec(
        members=members,
        views=standard_views(),
        classes=classes,
        tags=tags,
        tag_threshold=threshold,
        photos="drawn spots",
    )
    return Model(spec, held=held)


def without_head(model):
    members = [Member(backbone=member.backbone) for member in model.spec.members]
    return Model(ModelSpec(members=members, views=model.spec.views), held=model.held)
