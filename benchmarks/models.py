"""Classifiers to time: published backbones under a random head, which costs the same as any."""

import numpy as np

from dermray.model.folder import SPEC_FILE, Model, open_model
from dermray.model.head import Head, pack_head
from dermray.model.metadata import MetadataEncoding
from dermray.model.novelty import fit_novelty
from dermray.model.spec import Member, sha256
from dermray.storage.locations import cache_folder

B0 = "efficientnet_b0.ra_in1k@224"
B4 = "efficientnet_b4.ra2_in1k@380"
CLASSES = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")


def timing_model(backbone: str = B4) -> str:
    """The folder of a seven-class model with colour constancy, made on first use."""
    folder = cache_folder() / "benchmarks" / backbone
    if not (folder / SPEC_FILE).exists():
        base = open_model(f"timm:{backbone}")
        spec = base.spec.members[0].backbone.model_copy(update={"color_constancy": True})
        normal, hidden = np.random.default_rng(0).standard_normal, 32
        head = Head(
            image_weight=normal((len(CLASSES), spec.width)) / 10,
            hidden_weight=normal((hidden, MetadataEncoding().width)),
            hidden_bias=np.zeros(hidden),
            metadata_weight=normal((len(CLASSES), hidden)) / 10,
            bias=np.zeros(len(CLASSES)),
        )
        data = pack_head(head, fit_novelty(normal((1024, spec.width)), np.zeros(1024)))
        member = Member(backbone=spec, head_sha256=sha256(data))
        classifier = base.spec.model_copy(update={"members": (member,), "classes": CLASSES})
        Model(classifier, base.folder, {member.head_file: data}).save(folder)
    return str(folder)
