"""Checks the GPU path against the CPU's fp32 answers, and times it beside stock loops.

    python -m benchmarks.gpu [--photos DIR] [--model M] [--images N] [--device D] [--parts P...]

It needs neither Ray nor FAISS. The stock scoring loop is eager autocast, with CPU workers decoding.
`decoding` and `graphs` time what dermray does not use, nvJPEG and compiled graphs, to show whether
it should.
"""

import argparse
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import training_step
from benchmarks.models import timing_model
from benchmarks.peers import stock_views
from benchmarks.timing import in_turns, jpegs, seconds_of, spread
from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.model.folder import open_model
from dermray.model.novelty import unit_length
from dermray.model.predictor import Predictor
from dermray.model.runtimes import choose_backend, local_device, usable_cores
from dermray.model.runtimes.tensor_views import render_tensor, to_device
from dermray.model.runtimes.torch import arithmetic
from dermray.model.views import FULL_VIEWS, render

_CHECKED = 8
_STOCK_IMAGES_A_BATCH = 6
_DECODED_AT_ONCE = 16
_PARTS = ["scoring", "training", "decoding", "graphs"]


class StockViews(torch.utils.data.Dataset):
    def __init__(self, files, spec):
        self.files, self.spec = files, spec

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = np.asarray(Image.open(self.files[index]).convert("RGB"))
        return stock_views(pixels, self.spec.views[:FULL_VIEWS], self.spec.members[0].backbone)


def stock_loop(model, backend, files):
    network = model.network(model.spec.members[0].backbone).to(backend.device)
    loader = torch.utils.data.DataLoader(
        StockViews(files, model.spec),
        _STOCK_IMAGES_A_BATCH,
        num_workers=usable_cores(),
        pin_memory=backend.device == "cuda",
        persistent_workers=True,
    )

    def run():
        with torch.inference_mode(), arithmetic(backend.device, backend.precision):
            for views in loader:
                planar = views.flatten(0, 1).to(backend.device).permute(0, 3, 1, 2).contiguous()
                network(planar.permute(0, 2, 3, 1))[1].cpu()

    return run


def render_on_device(predictor, chosen):
    for runtime in predictor.runtimes:
        runtime.renders_on_device = chosen


def check(predictor, files):
    picture, side = predictor.open(files[0]).image, predictor.spec.members[0].backbone.image_size
    photo = to_device(np.asarray(picture), predictor.backend.device)
    for view in predictor.spec.views[:FULL_VIEWS]:
        made = render_tensor(photo, view, side).cpu().numpy().astype(int)
        if np.abs(made - render(picture, view, side)).mean() > 0.5:
            raise SystemExit(f"The device's pixels for {view} are not Pillow's.")
    exact = Predictor(predictor.model, choose_backend(predictor.model, "torch", "fp32", "cpu"))
    render_on_device(predictor, predictor.backend.device != "mps")
    together = predictor.predict(files, views=2)
    for name, other in [("the CPU", exact), ("each photo alone", predictor)]:
        pairs = [(a, other.predict(file, views=2)) for a, file in zip(together, files, strict=True)]
        cosine = min(unit_length(a.embedding) @ unit_length(b.embedding) for a, b in pairs)
        gap = max(
            abs(a.probabilities[k] - b.probabilities[k]) for a, b in pairs for k in a.probabilities
        )
        print(f"against {name}: least cosine {cosine:.5f}, most change of probability {gap:.4f}")
        if cosine < 0.999 or gap > 0.02:
            raise SystemExit("The answers differ.")


def print_rates(seconds, count, unit):
    """Each contender's rate, and how it compares with the first one's."""
    first = next(iter(seconds.values()))
    for name, taken in seconds.items():
        print(f"{name}: {spread(count / taken, 1)} {unit} a second; ratio {spread(first / taken)}")


def time_scoring(predictor, files):
    def ours(on_device):
        render_on_device(predictor, on_device)
        predictor.predict(files, views=FULL_VIEWS)

    contenders = {"stock": stock_loop(predictor.model, predictor.backend, files)}
    if predictor.backend.device != "mps":
        contenders["dermray, views by torch"] = partial(ours, True)
    contenders["dermray, views by Pillow"] = partial(ours, False)
    print_rates(in_turns(contenders), len(files), "images")


def time_decoding(predictor, files):
    """Ours is isolated and reduced in size. Either leaves pixels on the host, for thumbnails."""
    from torchvision.io import decode_jpeg

    device = "cuda" if predictor.backend.device == "cuda" else "cpu"
    contents = [file.read_bytes() for file in files]
    tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in contents]

    def ours():
        with ThreadPoolExecutor(2 * usable_cores()) as pool:
            list(pool.map(lambda data: predictor.open(data).size, contents))

    def theirs():
        for start in range(0, len(tensors), _DECODED_AT_ONCE):
            for photo in decode_jpeg(tensors[start : start + _DECODED_AT_ONCE], "RGB", device):
                photo.cpu()

    contenders = {"dermray's decoders": ours, f"torchvision's on {device}": theirs}
    print_rates(in_turns(contenders), len(files), "images")


def time_graphs(predictor, count):
    """The network alone on full batches. Every other size of batch would be compiled again."""
    backbone, backend = predictor.spec.members[0].backbone, predictor.backend
    network = predictor.model.network(backbone)
    network.to(backend.device, memory_format=torch.channels_last)
    size, side = predictor.runtimes[0].capacity, backbone.image_size
    views = torch.randint(256, (size, side, side, 3), dtype=torch.uint8, device=backend.device)
    batches = max(1, count // size)

    def run(module, batches):
        with torch.inference_mode(), arithmetic(backend.device, backend.precision):
            for _ in range(batches):
                module(views)[1].cpu()

    for name, compiler in [("CUDA graphs", "cudagraphs"), ("torch.compile", "inductor")]:
        compiled = torch.compile(network, backend=compiler)
        try:
            print(f"{name}: {seconds_of(run, compiled, 3):.0f} s to start")
        except Exception as error:  # a machine may lack a C compiler
            print(f"{name} failed: {error}")
            continue
        contenders = {
            "eager": partial(run, network, batches),
            name: partial(run, compiled, batches),
        }
        print_rates(in_turns(contenders), batches * size, "views")
        torch.compiler.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; by default, drawn ones")
    parser.add_argument("--model", help="by default, EfficientNet-B4 at 380 px")
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--device", default=local_device())
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    options = parser.parse_args()
    model = open_model(options.model or timing_model())
    predictor = Predictor(model, choose_backend(model, "torch", device=options.device))
    print(predictor.backend, torch.cuda.get_device_name() if options.device == "cuda" else "")
    with tempfile.TemporaryDirectory() as scratch:
        if not options.photos:
            for number, kind in zip(range(_CHECKED), itertools.cycle(KINDS)):
                draw_lesion(kind, number, size=(600, 450)).save(f"{scratch}/{number}.jpg")
        photos = jpegs(options.photos or Path(scratch))
        files = list(itertools.islice(itertools.cycle(photos), options.images))
        check(predictor, photos[:_CHECKED])
        parts = {
            "scoring": partial(time_scoring, predictor, files),
            "training": partial(training_step.compare, options.device, {}),
            "decoding": partial(time_decoding, predictor, files),
            "graphs": partial(time_graphs, predictor, len(files)),
        }
        for name in options.parts:
            print(f"\n{name.capitalize()}", flush=True)
            parts[name]()


if __name__ == "__main__":
    main()
