"""`dermray serve`: latency beside a stock Ray Serve deployment, rate, and ten times its load.

    python -m benchmarks.serving latency PHOTOS [--model M] [--views auto]
    python -m benchmarks.serving load PHOTOS [--model M]

Both start their own servers on loopback, with EfficientNet-B4 unless given a model.
"""

import asyncio
import io
import itertools
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import requests
import typer
from PIL import Image

import dermray
from benchmarks.explaining import spread
from benchmarks.models import timing_model
from benchmarks.scoring import processor

app = typer.Typer(help=__doc__, add_completion=False)


@app.command(hidden=True)
def stock(model: str, port: int = 8000):
    """Ray Serve and timm at ten views, as their manuals show."""
    from ray import serve

    from benchmarks.peers import StockClassifier
    from dermray.cluster import ray_session

    @serve.deployment
    class Classifier:
        def __init__(self):
            self.classifier = StockClassifier(model, 10)

        async def __call__(self, request):
            form = await request.form()
            photo = Image.open(io.BytesIO(await form["image"].read())).convert("RGB")
            return {"probabilities": self.classifier.classify(np.asarray(photo))[0].tolist()}

    with ray_session():
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(Classifier.bind(), blocking=True)


@contextmanager
def server(*arguments):
    """Yields the process and its address, once it has classified a photo."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, blank = f"http://127.0.0.1:{port}", io.BytesIO()
    Image.new("RGB", (600, 450)).save(blank, "JPEG")
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
        process = psutil.Popen(command, stdout=log, stderr=log)
        try:
            while not answers(url, blank.getvalue()):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read())
                time.sleep(0.2)
            yield process, url
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()


def answers(url, image):
    with suppress(requests.ConnectionError):
        return requests.post(f"{url}/v1/classify", files={"image": image}).ok


def seconds_for(url, image, views):
    started = time.perf_counter()
    requests.post(url, {"views": views}, files={"image": image}).raise_for_status()
    return time.perf_counter() - started


@app.command()
def latency(photos: Path, model: str = "", views: str = "10", count: int = 12):
    """One request at a time, the servers taking turns. The peer always spends ten views."""
    model, times = model or timing_model(), []
    print(f"{processor()}; {model}; views {views}")
    with tempfile.TemporaryDirectory() as scratch:
        dermray.score(photos, model, f"{scratch}/results", views=1, engine="local")
        dermray.build_index(f"{scratch}/results", index := f"{scratch}/index")
        with (
            server("dermray", "serve", "--model", model, "--index", index) as (_, ours),
            server("benchmarks.serving", "stock", model) as (_, peer),
        ):
            urls = [peer, f"{ours}/v1/classify", f"{ours}/v1/analyze"]
            for image in itertools.islice(itertools.cycle(_read(photos)), count + 1):
                times.append([seconds_for(url, image, views) for url in urls])
    theirs, classify, analyze = np.transpose(times[1:])
    for name, seconds in [("stock", theirs), ("classify", classify), ("analyze", analyze)]:
        print(f"{name}, ms: {spread(1000 * seconds, 0)}")
    print(f"classify / stock: {spread(classify / theirs, 3)}")
    print(f"analyze / classify: {spread(analyze / classify)}")


@app.command()
def load(photos: Path, model: str = "", views: str = "10", count: int = 42, seconds: int = 40):
    """The rate beside the batch job's; then ten times that, a tenth of it broken; then a kill."""
    model, images = model or timing_model(), _read(photos)
    print(f"{processor()}; {model}; views {views}")
    with server("dermray", "serve", "--model", model) as (process, url):
        route = f"{url}/v1/classify"
        rates = [
            (
                _batch_rate(photos, model, views, count),
                asyncio.run(_rate(route, images, views, count)),
            )
            for _ in range(3)
        ]
        batch, served = np.transpose(rates)
        print(f"images a second: score {spread(batch)}, HTTP {spread(served)}")
        print(f"HTTP / score: {spread(served / batch)}")

        before = [seconds_for(route, image, views) for image in images[:5]]
        pace = 10 * np.median(served)
        replies, memory = asyncio.run(_overload(route, images, views, pace, seconds, process))
        after = [seconds_for(route, image, views) for image in images[:5]]
        print(f"{pace:.0f} requests a second for {seconds} s: {Counter(s for s, _ in replies)}")
        for status in (200, 503):
            if waits := [wait for given, wait in replies if given == status]:
                print(f"  seconds to a {status}: {spread(waits, 3)}")
        print(f"  GB in all processes, from start to end: {' '.join(f'{gb:.2f}' for gb in memory)}")
        print(f"  seconds for a lone request: before {spread(before)}, after {spread(after)}")

        family = [one for one in process.children(recursive=True) if one.status() != "zombie"]
        for replica in [one for one in family if "ModelReplica" in str(one.cmdline())]:
            replica.kill()
        killed = time.monotonic()
        while not answers(url, images[0]):
            time.sleep(0.1)
        print(f"answering again {time.monotonic() - killed:.1f} s after its replicas were killed")


def _read(photos):
    return [path.read_bytes() for path in sorted(photos.glob("*.jpg"))]


def _batch_rate(photos, model, views, count):
    """The batch job's own shard function, warm, with none of its start-up, Ray or writing."""
    from dermray.data.sources import open_sources
    from dermray.pipelines.changes import with_metadata
    from dermray.shards import ShardScorer

    scorer = ShardScorer(dermray.load(model), views)
    with open_sources([photos], columns={}) as listing:
        listing = with_metadata(listing, dermray.Tables())
        scorer(listing.slice(0, 1))
        started = time.perf_counter()
        scorer(listing.take(np.arange(count) % len(listing)))
    return count / (time.perf_counter() - started)


async def _post(session, url, image, views):
    form, started = aiohttp.FormData({"views": views}), time.perf_counter()
    form.add_field("image", image, filename="photo.jpg")
    try:
        async with session.post(url, data=form) as reply:
            await reply.read()
            return reply.status, time.perf_counter() - started
    except aiohttp.ClientError as error:
        return type(error).__name__, time.perf_counter() - started


async def _rate(url, images, views, count):
    """Successful replies a second, with four callers for each core."""
    connections = aiohttp.TCPConnector(limit=4 * psutil.cpu_count())
    async with aiohttp.ClientSession(connector=connections) as session:
        started, chosen = time.perf_counter(), itertools.islice(itertools.cycle(images), count)
        replies = await asyncio.gather(*(_post(session, url, image, views) for image in chosen))
    return sum(status == 200 for status, _ in replies) / (time.perf_counter() - started)


async def _overload(url, images, views, pace, seconds, process):
    """Requests arrive on time, whether or not earlier ones have been answered."""
    tasks, memory, total = [], [], round(pace * seconds)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started = time.perf_counter()
        for number, image in zip(range(total), itertools.cycle(images)):
            await asyncio.sleep(started + number / pace - time.perf_counter())
            if number % 10 == 9:
                image = [image[: len(image) // 2], image[::-1], b""][number % 3]
            tasks.append(asyncio.create_task(_post(session, url, image, views)))
            if number % (total // 5) == 0 or number == total - 1:
                memory.append(asyncio.create_task(asyncio.to_thread(_gigabytes, process)))
        return await asyncio.gather(*tasks), await asyncio.gather(*memory)


def _gigabytes(process):
    family = [one for one in process.children(recursive=True) if one.status() != "zombie"]
    return sum(one.memory_full_info().pss for one in [process, *family]) / 1e9


if __name__ == "__main__":
    app()
