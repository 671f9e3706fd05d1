"""What a user could write instead of `dermray score`, with the same weights, views and cores.

    python -m benchmarks.peers stock|tuned MODEL IMAGES VIEWS OUT.parquet

Each prints `done N` as images finish, from which the steady rate is taken.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dermray.model.folder import open_model
from dermray.model.head import unpack_head
from dermray.model.runtimes import usable_cores


def stock_views(pixels, views, backbone):
    """The paper's steps as they read: resize, shades of gray in NumPy, then crop each view."""
    image = Image.fromarray(pixels)
    zoom = 1024 / max(image.size)
    image = image.resize((round(image.width * zoom), round(image.height * zoom)), Image.BICUBIC)
    if backbone.color_constancy:
        values = np.asarray(image, np.float32)
        light = np.mean(values**6, axis=(0, 1)) ** (1 / 6)
        values = values * (np.linalg.norm(light) / np.sqrt(3) / light)
        image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    return np.stack([_view(image, view, backbone.image_size) for view in views])


def _view(image, view, side):
    square = image.resize((side, side), Image.BICUBIC, box=view.box(image.size))
    turned = np.rot90(np.asarray(square), int(view.angle) // 90)
    return np.ascontiguousarray(turned[:, ::-1] if view.flip else turned)


def mean_softmax(embeddings, head):
    logits = embeddings @ head.image_weight.T + head.bias
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return (odds / odds.sum(axis=1, keepdims=True)).mean(axis=0)


class StockClassifier:
    """timm in eager fp32 on all cores, with an image's views as one batch."""

    def __init__(self, model_folder, views):
        import torch

        torch.set_num_threads(usable_cores())
        model = open_model(model_folder)
        member = model.spec.members[0]
        self.spec, self.views = member.backbone, model.spec.views[:views]
        self.network = model.network(member.backbone)
        self.head, _ = unpack_head(model.read(member.head_file))

    def classify(self, pixels):
        import torch

        # Planar and contiguous, as torchvision's ToTensor leaves it.
        planar = torch.from_numpy(stock_views(pixels, self.views, self.spec)).permute(0, 3, 1, 2)
        with torch.inference_mode():
            embeddings = self.network(planar.contiguous().permute(0, 2, 3, 1))[1].numpy()
        return mean_softmax(embeddings, self.head), embeddings[0]

    def __call__(self, batch):
        probabilities, embeddings = zip(*map(self.classify, batch["image"]), strict=True)
        return {
            "path": batch["path"],
            "probabilities": np.stack(probabilities),
            "embedding": np.stack(embeddings),
        }


def stock(model_folder, files, views):
    """Ray Data's `read_images` and `map_batches`, as its manual shows."""
    import ray

    from dermray.cluster import ray_session

    with ray_session():
        ray.data.DataContext.get_current().enable_progress_bars = False
        images = ray.data.read_images(
            [str(file) for file in files],
            mode="RGB",
            include_paths=True,
            override_num_blocks=max(1, len(files) // 2),
        )
        # The actor reserves one CPU, or reading would starve, but its threads use them all.
        scored = images.map_batches(
            StockClassifier,
            fn_constructor_args=(model_folder, views),
            batch_size=2,
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        for batch in scored.iter_batches(batch_size=None, prefetch_batches=0):
            yield from zip(batch["path"], batch["probabilities"], batch["embedding"], strict=True)


def tuned(model_folder, files, views):
    """One process: reduced-size decoding, a lookup table, and asynchronous OpenVINO requests."""
    import openvino as ov

    from dermray.model.runtimes.openvino import convert

    model = open_model(model_folder)
    member = model.spec.members[0]
    side, chosen = member.backbone.image_size, model.spec.views[:views]
    head, _ = unpack_head(model.read(member.head_file))
    core = ov.Core()
    graph = core.read_model(convert(model, member.backbone))
    graph = ov.Model([graph.output(1).get_node()], graph.get_parameters())  # only the embedding
    compiled = core.compile_model(
        graph, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}
    )  # bf16 if native
    requests = ov.AsyncInferQueue(compiled)
    requests.set_callback(
        lambda request, found: found.append(request.get_output_tensor().data[0].copy())
    )

    def prepare(file):
        image = Image.open(file)
        image.draft("RGB", (side, side))
        image = image.convert("RGB")
        if member.backbone.color_constancy:
            levels = np.arange(256.0)
            light = (np.reshape(image.histogram(), (3, 256)) @ levels**6) ** (1 / 6)
            table = np.outer(np.linalg.norm(light) / np.sqrt(3) / light, levels)
            image = image.point(table.clip(0, 255).astype(int).ravel().tolist())
        return [_view(image, view, side)[None] for view in chosen]

    def finished(file, found):
        return str(file), mean_softmax(np.stack(found), head), found[0]

    waiting = []
    with ThreadPoolExecutor(usable_cores()) as pool:
        ahead = [pool.submit(prepare, file) for file in files[:4]]
        for index, file in enumerate(files):
            ahead += [pool.submit(prepare, later) for later in files[index + 4 : index + 5]]
            waiting.append((file, found := []))
            for pixels in ahead.pop(0).result():
                requests.start_async([pixels], found)
            while waiting and len(waiting[0][1]) == views:
                yield finished(*waiting.pop(0))
    requests.wait_all()
    yield from (finished(*entry) for entry in waiting)


def main(peer, model_folder, images, views, out):
    rows = []
    for row in {"stock": stock, "tuned": tuned}[peer](
        model_folder, sorted(Path(images).iterdir()), int(views)
    ):
        rows.append(dict(zip(("path", "probabilities", "embedding"), row, strict=True)))
        print("done", len(rows), flush=True)
    pq.write_table(pa.Table.from_pylist(rows), out)


if __name__ == "__main__":
    main(*sys.argv[1:])
