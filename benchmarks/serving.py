"""`dermray serve`: latency beside a stock Ray Serve deployment, rate, and ten times its load.

    python -m benchmarks.serving latency PHOTOS [--model M] [--views auto]
    python -m benchmarks.serving load PHOTOS [--model M]

Both start their own servers on loopback, with EfficientNet-B4 unless given a model.
"""

import asyncio
import io
import itertools
import random
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
import pandas as pd
import psutil
import requests
import typer
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import dermray
from benchmarks.models import timing_model
from benchmarks.timing import jpegs, processor, seconds_of, spread
from dermray.model.runtimes import usable_cores

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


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
            until_answering(url, blank.getvalue(), process)
            yield process, url
        except Exception:
            log.seek(0)
            print(log.read()[-4000:], file=sys.stderr)
            raise
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()


def until_answering(url, image, process):
    """The statuses that came before the first answer."""
    statuses, deadline = Counter(), time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            reply = requests.post(f"{url}/v1/classify", files={"image": image}, timeout=120)
            if reply.ok:
                return statuses
            statuses[reply.status_code] += 1
        time.sleep(0.2)
    raise RuntimeError(f"{url} gave no answer, only {statuses}")


def seconds_for(url, image, views):
    form = {"data": {"views": views}, "files": {"image": image}}
    return seconds_of(lambda: requests.post(url, **form).raise_for_status())


def totals(url):
    """The service's own sums so far: seconds by stage, and views."""
    families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
    return {
        sample.labels.get("stage", "views"): sample.value
        for family in families
        for sample in family.samples
        if sample.name in ("dermray_stage_seconds_sum", "dermray_views_sum")
    }


@app.command()
def latency(photos: Path, model: str = "", views: str = "10", count: int = 6):
    """One request at a time, the servers taking turns. The peer always spends ten views."""
    model, files = model or timing_model(), jpegs(photos)[:count]
    print(f"{processor()}; {model}; views {views}")
    with tempfile.TemporaryDirectory() as scratch:
        (indexed := Path(scratch, "photos")).mkdir()
        for file in jpegs(photos)[-14:]:
            shutil.copy(file, indexed)
        dermray.score(indexed, model, f"{scratch}/results", views=1, engine="local")
        dermray.build_index(f"{scratch}/results", index := f"{scratch}/index")
        with (
            server("dermray", "serve", "--model", model, "--index", index) as (_, ours),
            server("benchmarks.serving", "stock", model) as (_, peer),
        ):
            urls = [peer, f"{ours}/v1/classify", f"{ours}/v1/analyze"]
            seconds_for(urls[-1], files[0].read_bytes(), "1")  # the other two are warm already
            times, spent = [], []
            for image in map(Path.read_bytes, files):
                before = totals(ours)
                pair = [seconds_for(url, image, views) for url in urls[:2]]
                spent.append({name: value - before[name] for name, value in totals(ours).items()})
                times.append([*pair, seconds_for(urls[2], image, views)])
    theirs, classify, analyze = np.transpose(times)
    for name, seconds in [("stock", theirs), ("classify", classify), ("analyze", analyze)]:
        print(f"{name}, ms: {spread(1000 * seconds, 0)}; mean {1000 * seconds.mean():.0f}")
    print(f"classify / stock: {spread(classify / theirs, 3)}")
    print(f"analyze / classify: {spread(analyze / classify)}")
    stages = pd.DataFrame(spent, columns=["views", "decode", "network", "queue"]).set_index("views")
    stages = 1000 * stages.assign(http=classify - stages.sum(axis=1).to_numpy(), all=classify)
    print("classify's median ms by stage; `queue` is the way through Ray and back")
    print(stages.groupby("views").median().round(1).assign(requests=stages.index.value_counts()))


@app.command()
def load(photos: Path, model: str = "", views: str = "10", count: int = 14, seconds: int = 30):
    """The rate beside the batch job's; then ten times that, a tenth of it broken; then a kill."""
    model, images = model or timing_model(), [file.read_bytes() for file in jpegs(photos)]
    print(f"{processor()}; {model}; views {views}")
    batch_rate = _batch_timer(photos, model, views)
    with server("dermray", "serve", "--model", model) as (process, url):
        route = f"{url}/v1/classify"
        # Two photos at once start the second decoder, which a lone one does not.
        batch_rate(2), served_rate(route, images, views, 2)
        rates = [(batch_rate(count), served_rate(route, images, views, count)) for _ in range(3)]
        batch, served = np.transpose(rates)
        print(f"images a second: score {spread(batch)}, HTTP {spread(served)}")
        print(f"HTTP / score: {spread(served / batch)}")

        before = [seconds_for(route, image, views) for image in images[:3]]
        pace = 10 * float(np.median(served))
        replies, memory = asyncio.run(overload(route, images, views, pace, seconds, process))
        after = [seconds_for(route, image, views) for image in images[:3]]
        print(f"{pace:.0f} requests a second for {seconds} s:")
        for outcome, number in Counter(reply[:2] for reply in replies).most_common():
            waits = [reply[2] for reply in replies if reply[:2] == outcome]
            print(f"  {number} {outcome[0]} uploads got {outcome[1]} in {spread(waits, 3)} s")
        print(f"  GB in all processes, from start to end: {' '.join(f'{gb:.2f}' for gb in memory)}")
        print(f"  seconds for a lone request: before {spread(before)}, after {spread(after)}")

        for replica in (replicas := replicas_of(process)):
            replica.kill()
        killed = time.monotonic()
        refusals = until_answering(url, images[0], process)
        print(
            f"killed {len(replicas)} replica(s): answering again in "
            f"{time.monotonic() - killed:.1f} s, with {refusals.total()} requests refused"
        )


def _batch_timer(photos, model, views):
    """Times the batch job's own shard function, with none of its start-up, Ray or writing."""
    from dermray.images.sources import open_sources
    from dermray.pipelines.scoring.changes import with_metadata
    from dermray.shards import ShardScorer

    scorer = ShardScorer(dermray.load(model), views)
    with open_sources([photos], columns={}) as listing:
        listing = with_metadata(listing, dermray.Tables())

    return lambda count: count / seconds_of(scorer, listing.take(np.arange(count) % len(listing)))


def served_rate(url, images, views, count):
    """Replies a second, to enough callers to keep the cores busy but not to fill the queue."""
    started, chosen = time.perf_counter(), itertools.islice(itertools.cycle(images), count)
    with ThreadPoolExecutor(max(4, usable_cores())) as callers:
        list(callers.map(lambda image: seconds_for(url, image, views), chosen))
    return count / (time.perf_counter() - started)


async def overload(url, images, views, pace, seconds, process):
    """Requests arrive on time, whether or not earlier ones have been answered.

    Gives each one's kind, status and seconds, and the server's gigabytes along the way.
    """
    tasks, memory, total = [], [], round(pace * seconds)
    # At random: every tenth could keep step with the places that come free in the queue.
    broken = set(random.Random(0).sample(range(total), total // 10))

    async def post(kind, image):
        form, sent = aiohttp.FormData({"views": views}), time.perf_counter()
        form.add_field("image", image, filename="photo.jpg")
        try:
            async with session.post(url, data=form) as reply:
                await reply.read()
                return kind, reply.status, time.perf_counter() - sent
        except aiohttp.ClientError as error:
            return kind, type(error).__name__, time.perf_counter() - sent

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started = time.perf_counter()
        for number, image in zip(range(total), itertools.cycle(images)):
            await asyncio.sleep(started + number / pace - time.perf_counter())
            if number in broken:
                image = [image[: len(image) // 2], image[::-1], b""][number % 3]
            tasks.append(asyncio.create_task(post("broken" if number in broken else "good", image)))
            if number % (total // 5 + 1) == 0 or number == total - 1:
                memory.append(asyncio.create_task(asyncio.to_thread(_gigabytes, process)))
        return await asyncio.gather(*tasks), await asyncio.gather(*memory)


def _family(process, attribute):
    """Each living process of a server, with that attribute. Ray's workers come and go."""
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            if member.status() != psutil.STATUS_ZOMBIE:
                yield member, getattr(member, attribute)()


def replicas_of(process):
    return [
        one for one, words in _family(process, "cmdline") if "ModelReplica" in "".join(words[:1])
    ]


def _gigabytes(process):
    return sum(memory.pss for _, memory in _family(process, "memory_full_info")) / 1e9


if __name__ == "__main__":
    app()
