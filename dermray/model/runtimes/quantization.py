"""An OpenVINO graph in int8, by NNCF's post-training quantisation."""

import logging
from contextlib import redirect_stdout
from io import StringIO
from itertools import cycle

import nncf
import numpy as np
import openvino as ov

from dermray.data.synthetic import KINDS, draw_lesion

_SAMPLES = 24
_GRAIN = 6  # levels of 255


def quantize(graph: ov.Model, side: int) -> ov.Model:
    """Ranges are measured on drawn lesions: a model holds no photo, and every machine agrees."""
    random = np.random.default_rng(0)
    samples = []
    for number, kind in zip(range(_SAMPLES), cycle(KINDS)):
        drawn = np.asarray(draw_lesion(kind, number, size=(side, side), scaly=number % 4 == 0))
        grainy = drawn + random.normal(0, random.uniform(0, _GRAIN), (1, side, side, 1))
        samples.append(grainy.clip(0, 255).astype(np.uint8))
    is_transformer = any("Attention" in node.get_type_name() for node in graph.get_ops())
    nncf.set_log_level(logging.ERROR)
    with redirect_stdout(StringIO()):  # its progress bars
        return nncf.quantize(
            graph,
            nncf.Dataset(samples),
            subset_size=_SAMPLES,
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            # Seven-bit weights, as processors without VNNI would saturate on eight.
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE
            ),
        )
