"""Checks the GPU path against the CPU's fp32 answers, and times it beside other loops.

    python -m benchmarks.gpu [--photos DIR] [--model M] [--images N] [--device D] [--parts P...]

It needs neither Ray nor FAISS. A part that fails is reported, and the others still run.

    check      rows from feeders beside the CPU's at fp32, and beside each photo's alone
    scoring    two loops of eager autocast, whose CPU workers make the views, and dermray
    network    making views, and the network eager and as a CUDA graph, on full batches
    host       dermray with a network that costs nothing
    training   (on request) a training step beside a stock loop
    compiling  (on request) what dermray does not use: weights in half precision, torch.compile
    decoding   (on request) what dermray does not use: nvJPEG
"""

import argparse
import gc
import itertools
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from benchmarks import training_step
from benchmarks.models import timing_model
from benchmarks.peers import stock_views
from benchmarks.timing import in_turns, jpegs, linked, processor, seconds_of, spread
from dermray import feeders
from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.images.sources import open_sources
from dermray.model.color_constancy import shades_of_gray
from dermray.model.folder import open_model
from dermray.model.novelty import unit_length
from dermray.model.predictor import Predictor
from dermray.model.runtimes import choose_backend, local_device, usable_cores
from dermray.model.runtimes.cuda import FixedShapes
from dermray.model.runtimes.remote import Channel
from dermray.model.runtimes.requests import placement
from dermray.model.runtimes.tensor_views import render_batch, to_device
from dermray.model.runtimes.torch import TorchRuntime, arithmetic
from dermray.model.views import FULL_VIEWS, View, render
from dermray.results import METADATA
from dermray.shards import ShardScorer

_CHECKED = 6
_CHECKED_VIEWS = 3
_REPEATS = 3
_PEER_IMAGES_A_BATCH = 6
_SHARD_IMAGES_A_CORE = 200
_GPU_BATCH = 120
_DECODED_AT_ONCE = 16


def start_predictor(options):
    """On a CPU too, it works as on a GPU."""
    model = open_model(options.model or timing_model())
    predictor = Predictor(model, choose_backend(model, "torch", device=options.device))
    for runtime in predictor.runtimes:
        runtime.renders_on_device = predictor.backend.device != "mps"
        runtime.capacity = max(runtime.capacity, 2 * FULL_VIEWS)
    on_cuda = predictor.backend.device == "cuda"
    print(f"{predictor.backend}, {torch.cuda.get_device_name() if on_cuda else processor()}")
    return predictor


def listing(folder):
    with open_sources([folder]) as images:
        for field in METADATA:
            images = images.append_column(field, pa.nulls(len(images), field.type))
        return images


@contextmanager
def fed_scorer(predictor, views, images):
    """What `score` runs, with its feeders started whatever the size of the job."""
    with (
        patch.object(feeders, "_WORTH_FEEDERS", 0),
        closing(feeders.Scorer(predictor, views)) as scorer,
    ):
        print(f"  views={views}: first rows after {seconds_of(scorer, images[:_CHECKED]):.1f} s")
        yield scorer


def check(predictor, folder):
    images, model = listing(folder), predictor.model
    exact = Predictor(model, choose_backend(model, "torch", "fp32", "cpu"))
    alone = ShardScorer(predictor, _CHECKED_VIEWS)
    references = {
        "the CPU at fp32": ShardScorer(exact, _CHECKED_VIEWS)(images[:_CHECKED]),
        "each photo alone": pa.concat_tables(alone(images[i : i + 1]) for i in range(_CHECKED)),
    }
    with fed_scorer(predictor, _CHECKED_VIEWS, images) as scorer:
        # Each photo many times over, so that it meets other neighbours and sizes of batch.
        copies = 1 if predictor.backend.device == "cpu" else 80
        rows = scorer(pa.concat_tables([images[:_CHECKED]] * copies)).to_pylist()
    agrees = True
    for name, reference in references.items():
        pairs = list(zip(rows, itertools.cycle(reference.to_pylist())))
        cosine = min(
            unit_length(np.array(a["embedding"])) @ unit_length(np.array(b["embedding"]))
            for a, b in pairs
        )
        gaps = [abs(a[key] - b[key]) for a, b in pairs for key in a if key.startswith("prob_")]
        area = max(abs((a.get("lesion_area") or 0) - (b.get("lesion_area") or 0)) for a, b in pairs)
        print(
            f"  against {name}: least cosine {cosine:.5f}, most change of probability "
            f"{max(gaps, default=0):.4f} and of lesion area {area:.4f}"
        )
        agrees &= cosine > 0.999 and max(gaps, default=0) < 0.02 and area < 0.02
    if not agrees:
        raise RuntimeError("The answers differ.")


class PeerViews(torch.utils.data.Dataset):
    def __init__(self, files, spec, make_views):
        self.files, self.spec, self.make_views = files, spec, make_views

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = np.asarray(Image.open(self.files[index]).convert("RGB"))
        return self.make_views(pixels, self.spec.views[:FULL_VIEWS], self.spec.members[0].backbone)


def tuned_views(pixels, views, backbone):
    """Colour constancy by lookup table, and one resampling for each view."""
    picture = Image.fromarray(pixels)
    picture = shades_of_gray(picture)[0] if backbone.color_constancy else picture
    return np.stack([render(picture, view, backbone.image_size) for view in views])


def peer_loop(predictor, files, make_views):
    """It runs the network and no more: it has no head, outline, hash or thumbnail."""
    model, backend = predictor.model, predictor.backend
    network = model.network(model.spec.members[0].backbone).to(backend.device)
    loader = torch.utils.data.DataLoader(
        PeerViews(files, model.spec, make_views),
        _PEER_IMAGES_A_BATCH,
        num_workers=usable_cores(),
        pin_memory=backend.device == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )

    def run(batches=None):
        with torch.inference_mode(), arithmetic(backend.device, backend.precision):
            for views in itertools.islice(loader, batches):
                pixels = views.flatten(0, 1).to(backend.device, non_blocking=True)
                if make_views is stock_views:  # whose network takes its channels first
                    pixels = pixels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
                network(pixels)[1].cpu()

    run(2)
    return run


def timing(owner, name, seconds):
    """Patches a method to add each call's CPU time to a list."""
    method = getattr(owner, name)

    def timed(*arguments, **options):
        before = time.thread_time()
        result = method(*arguments, **options)
        seconds.append(time.thread_time() - before)
        return result

    return patch.object(owner, name, timed)


class OurLoop:
    """Scores a listing, and notes this process's CPU time, which bounds its interpreter's."""

    def __init__(self, scorer, runtimes, images):
        self.scorer, self.runtimes, self.images = scorer, runtimes, images
        self.milliseconds = []
        self.scorer(images[: 32 * usable_cores()])  # so that every feeder has started

    def __call__(self):
        step, staging, replying = _SHARD_IMAGES_A_CORE * usable_cores(), [], []
        shards = [self.images[at : at + step] for at in range(0, len(self.images), step)]
        with timing(TorchRuntime, "_stage", staging), timing(Channel, "_write", replying):
            started = time.process_time()
            rows = pa.concat_tables(self.scorer.map(shards))
            seconds = np.array([time.process_time() - started, sum(staging + replying)])
        if errors := rows["error"].drop_null():
            raise RuntimeError(f"{len(errors)} images failed: {errors[0]}")
        self.milliseconds.append(1000 * seconds / len(rows))
        self.views = np.mean(rows["views"])
        self.images_a_batch = len(rows) * len(self.runtimes) / len(staging)

    def report(self, name):
        total, copying = np.median(self.milliseconds, axis=0)
        rest = total - copying
        print(
            f"  {name}: {self.views:.1f} views an image, {self.images_a_batch:.1f} images a batch."
            f"\n    The network's process takes {total:.3f} ms of CPU an image, of which "
            f"{copying:.3f} is NumPy copying pixels and features.\n    The rest, "
            f"{rest:.3f} ms, would allow {1000 / rest:,.0f} images a second."
        )


def time_loops(predictor, folder, peers):
    images = listing(folder)
    settings = {"dermray, ten views": FULL_VIEWS}
    if predictor.spec.stopping:
        settings["dermray, by default"] = "auto"
    with ExitStack() as stack:
        ours = {}
        for name, views in settings.items():
            scorer = stack.enter_context(fed_scorer(predictor, views, images))
            ours[name] = OurLoop(scorer, predictor.runtimes, images)
        loops = peers | ours
        rounds = [[seconds_of(loop) for loop in loops.values()] for _ in range(_REPEATS)]
    print_rates(dict(zip(loops, np.transpose(rounds), strict=True)), len(images), "images")
    for name, loop in ours.items():
        loop.report(name)


def time_scoring(predictor, folder):
    makers = {"stock": stock_views, "tuned workers": tuned_views}
    peers = {name: peer_loop(predictor, jpegs(folder), make) for name, make in makers.items()}
    time_loops(predictor, folder, peers)


def time_host(predictor, folder):
    """One real answer stands for all. A CPU, which is also the device, makes one tiny view."""

    def tiny_view(photos, *_):
        whole = placement(View(), (8, 8))[None]
        return render_batch(photos[:1, :8, :8], np.zeros(1, int), whole, 4, torch.float32)

    device = predictor.backend.device
    for runtime in predictor.runtimes:
        views = first_views(predictor, folder, 1, runtime.side)()
        outputs = [
            output.expand(_GPU_BATCH, *output.shape[1:]) for output in runtime.network(views)
        ]
        outputs[0], runtime._dtype = outputs[0].half(), torch.float16
        runtime.network, runtime.capacity = lambda _, outputs=outputs: outputs, _GPU_BATCH
    with ExitStack() as stack:
        stack.enter_context(patch("dermray.model.runtimes.torch.FixedShapes", lambda net, *_: net))
        if device == "cpu":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # or idle threads would spin
            stack.enter_context(patch("dermray.model.runtimes.torch.render_batch", tiny_view))
        time_loops(predictor, folder, {})


def first_views(predictor, folder, count, side):
    """A function that makes this many views of the folder's first photo on the device."""
    picture, backend = predictor.open(jpegs(folder)[0]).image, predictor.backend
    views = itertools.islice(itertools.cycle(predictor.spec.views[:FULL_VIEWS]), count)
    placements = np.array([placement(view, picture.size) for view in views])
    padded = np.pad(picture, [(0, -picture.height % 8), (0, -picture.width % 8), (0, 0)])
    owners = np.arange(count) // FULL_VIEWS
    photos = to_device(np.stack([padded] * (owners[-1] + 1)), backend.device)
    dtype = torch.float16 if backend.precision == "fp16" else torch.float32
    return partial(render_batch, photos, owners, placements, side, dtype)


def time_batches(predictor, steps):
    device, size = predictor.backend.device, predictor.runtimes[0].capacity
    batches = 1 if device == "cpu" else 10

    def run(step):
        for _ in range(batches):
            step()
        getattr(torch, device).synchronize()

    seconds = in_turns({name: partial(run, step) for name, step in steps.items()})
    print_rates(seconds, batches * size, "views")


def time_network(predictor, folder):
    runtime, device = predictor.runtimes[0], predictor.backend.device
    make_views = first_views(predictor, folder, runtime.capacity, runtime.side)
    graphed = FixedShapes(runtime.network, [runtime.capacity], runtime.side, device)
    views = make_views()
    steps = {"eager": partial(runtime.network, views), "graphed": partial(graphed, views)}
    time_batches(predictor, steps | {"making views alone": make_views})


def time_compiling(predictor, folder):
    runtime, device = predictor.runtimes[0], predictor.backend.device
    views = first_views(predictor, folder, runtime.capacity, runtime.side)()
    module = predictor.model.network(predictor.spec.members[0].backbone).requires_grad_(False)
    module.to(device, memory_format=torch.channels_last).net.half()
    forward = module.net.forward_features
    module.net.forward_features = lambda pixels: forward(pixels.half())
    eager = {"eager": partial(runtime.network, views)}
    for name, network in [("half weights", module), ("and compiled", torch.compile(module))]:
        seconds = seconds_of(network, views)
        cosine = torch.cosine_similarity(network(views)[1], runtime.network(views)[1]).min()
        print(f"  {name}: {seconds:.0f} s to start, least cosine {cosine:.5f}")
        time_batches(predictor, eager | {name: partial(network, views)})


def time_decoding(predictor, folder):
    """Ours is isolated and reduced in size. Either leaves pixels on the host, for thumbnails."""
    from torchvision.io import decode_jpeg

    device = "cuda" if predictor.backend.device == "cuda" else "cpu"
    contents = [file.read_bytes() for file in jpegs(folder)]
    tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in contents]

    def ours():
        with ThreadPoolExecutor(2 * usable_cores()) as pool:
            list(pool.map(lambda data: predictor.open(data).size, contents))

    def theirs():
        for start in range(0, len(tensors), _DECODED_AT_ONCE):
            for photo in decode_jpeg(tensors[start : start + _DECODED_AT_ONCE], "RGB", device):
                photo.cpu()

    contenders = {"dermray's decoders": ours, f"torchvision's on {device}": theirs}
    print_rates(in_turns(contenders), len(contents), "images")


def print_rates(seconds, count, unit):
    """Each contender's rate, and how it compares with the first one's."""
    first = next(iter(seconds.values()))
    for name, taken in seconds.items():
        print(f"  {name}: {spread(count / taken, 1)} {unit} a second; {spread(first / taken)} x")


_USUAL = {"check": check, "scoring": time_scoring, "network": time_network, "host": time_host}
_PARTS = _USUAL | {"training": None, "compiling": time_compiling, "decoding": time_decoding}


def run_part(name, options, folder):
    sys.stdout.reconfigure(line_buffering=True)
    signal.alarm(options.limit)
    if name == "training":
        training_step.compare(options.device or local_device(), {})
    else:
        _PARTS[name](start_predictor(options), folder)
    gc.collect()  # which ends the part's workers
    signal.alarm(0)


def failures(options, folder):
    """Runs the parts in one child, and in a new one after a failure, which may have spoilt CUDA."""
    remaining = list(options.parts)
    while remaining:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            try:
                while remaining:
                    print(f"\n{(name := remaining.pop(0)).capitalize()}", flush=True)
                    seconds = seconds_of(child.submit(run_part, name, options, folder).result)
                    print(f"  Took {seconds:.0f} s.")
            except Exception:
                print(f"  FAILED\n{traceback.format_exc()[-2500:]}")
                yield name


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; by default, drawn ones")
    parser.add_argument("--model", help="by default, EfficientNet-B4 at 380 px")
    parser.add_argument("--images", type=int, default=1200)
    parser.add_argument("--device")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_USUAL))
    parser.add_argument("--limit", type=int, default=0, help="seconds after which a part is ended")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.photos:
            for number, kind in zip(range(_CHECKED), itertools.cycle(KINDS)):
                draw_lesion(kind, number, size=(600, 450)).save(f"{scratch}/{number}.jpg")
        photos = jpegs(options.photos or Path(scratch))
        folder = linked(photos, max(options.images, _CHECKED), Path(scratch, "links"))
        failed = list(failures(options, folder))
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
