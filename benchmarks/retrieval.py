"""The index as it grows to a million cases, beside FAISS's flat, IVF-flat and HNSW indexes.

    python -m benchmarks.retrieval RESULTS [--sizes 100000 300000 1000000] [--hnsw-at N]

The embeddings of RESULTS come first, but for 500 that are kept back as queries. The rest are drawn
from a Gaussian mixture fitted to them. Thumbnails are real ones, repeated; records are made up.
HNSW is slow to build, so it is compared at the smallest size unless --hnsw-at names another.
It needs Linux, 8 GB of memory and 15 GB of scratch space.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import faiss
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

import dermray
from benchmarks.timing import processor
from dermray.model.novelty import unit_length
from dermray.results import open_results, write_results
from dermray.results.filters import Filter
from dermray.retrieval.index import open_index
from dermray.storage.locations import Location

K, QUERIES, ADDED, COMPONENTS, ROUNDS = 10, 500, 1000, 16, 3
MOST_EFFORT = 1024  # a peer that needs more is shown with the lower recall that it reaches
LABELS = ["nv", "mel", "bkl", "bcc", "akiec", "vasc", "df"]
FILTERS = ["sex=female", "label=mel", "label=df", ("label=df", "site=face", "age=40-45")]


def draw_like(real, count, random):
    """Unit vectors and their mixture components. A component's covariance is a quarter pooled."""
    from sklearn.cluster import KMeans

    clusters = KMeans(COMPONENTS, n_init=1, random_state=0).fit(real)
    offsets = real.astype(float) - clusters.cluster_centers_[clusters.labels_]
    pooled = np.cov(offsets.T) + 1e-9 * np.eye(real.shape[1])
    components = np.append(clusters.labels_, random.choice(clusters.labels_, count - len(real)))
    vectors = np.empty((count, real.shape[1]), np.float32)
    for number, centre in enumerate(clusters.cluster_centers_):
        own = offsets[clusters.labels_ == number]
        shape = np.linalg.cholesky(0.75 * own.T @ own / len(own) + 0.25 * pooled)
        rows = np.flatnonzero(components == number)
        noise = random.standard_normal((len(rows), len(centre)), np.float32)
        vectors[rows] = unit_length(centre + noise @ shape.T.astype(np.float32))
    vectors[: len(real)] = real
    return vectors, components


def made_up_records(components, random):
    """Diagnoses follow the components, so that a filter on one leaves a far corner of the space."""
    count = len(components)
    numbers = pd.Series(np.arange(count)).astype("str")
    common = np.take(LABELS, np.minimum(components % 8, 5))
    return pd.DataFrame(
        {
            "image": numbers.str.zfill(12),
            "dx": np.where((components == 0) & (random.random(count) < 0.1), "df", common),
            "dx_type": random.choice(["histo", "consensus"], count),
            "lesion_id": "L" + numbers,
            "patient_id": "P" + (numbers.astype(int) // 4).astype("str"),
            "age": random.integers(2, 18, count) * 5,
            "sex": random.choice(["female", "male"], count),
            "site": random.choice(["back", "face", "hand", "foot", "chest", "neck"], count),
        }
    )


def extend_results(folder, real, vectors, stop, thumbnails, random):
    settings = real.manifest.model_copy(update={"parts": ()})
    with write_results(Location.of(folder), settings) as writer:
        schema = writer.results.schema
        for start in range(len(writer.results), stop, 8192):
            numbers = np.arange(start, min(stop, start + 8192))
            names = [f"{number:012}" for number in numbers]
            columns = {
                "path": [f"{name}.jpg" for name in names],
                "image_id": names,
                "sha256": [random.bytes(32).hex() for _ in names],
                "status": ["ok"] * len(names),
                "embedding": pa.FixedSizeListArray.from_arrays(
                    vectors[numbers].ravel(), vectors.shape[1]
                ).cast(pa.list_(pa.float32())),
                "thumbnail": thumbnails.take(numbers % len(thumbnails)),
            }
            writer.add(
                pa.table([columns.get(f.name, pa.nulls(len(names))) for f in schema], schema)
            )


def timed(work, *arguments, **options):
    start = time.perf_counter()
    answer = work(*arguments, **options)
    return time.perf_counter() - start, answer


def latencies(search, queries):
    return np.array([timed(search, query[None])[0] for query in queries]) * 1000


def recall(found, truth):
    return np.mean([np.isin(true, ours).mean() for ours, true in zip(found, truth, strict=True)])


def numbers(answers):
    return [[int(case.image_id) for case in cases] for cases in answers]


def own_memory():
    """Megabytes that are not mapped files."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024 / 1e6


def as_a_new_process(folder, queries):
    before = own_memory()
    opening, index = timed(open_index, folder)
    times = latencies(lambda query: index.search(query, K), queries)
    memory = own_memory() - before
    return opening, np.median(times), np.quantile(times, 0.99), memory


def files(folder):
    return {entry.path: entry.size / 1e6 for entry in Location.of(folder).walk()}


def measure_filters(index, vectors, queries):
    print("\n| Filter | Matching | First query, ms | Median, ms | Recall@10 |\n" + "|---" * 5 + "|")
    ids = index.records["image_id"].cast(pa.int64()).to_numpy()
    for where in FILTERS:
        rows = ids[Filter.parse(where).matches(index.records)]
        truth = rows[faiss.knn(queries, vectors[rows], min(K, len(rows)))[1]]
        times = latencies(lambda query, where=where: index.search(query, K, where=where), queries)
        found = recall(numbers(index.search(queries, K, where=where)), truth)
        print(
            f"| {where} | {len(rows):,} | {times[0]:.0f} | {np.median(times):.2f} | {found:.3f} |"
        )


def peer(description, vectors, queries, truth, target):
    """A FAISS index, with the least effort at which it reaches our recall on these queries."""
    index = faiss.index_factory(vectors.shape[1], description)
    start = time.perf_counter()
    if not index.is_trained:
        index.train(vectors[:: max(1, len(vectors) // (40 * index.nlist))])
    index.add(vectors)
    seconds = time.perf_counter() - start
    megabytes, setting = vectors.nbytes / 1e6, ""
    if knob := {"IVF": "nprobe", "HNS": "efSearch"}.get(description[:3]):
        extra = 8 * len(vectors) if knob == "nprobe" else 4 * index.hnsw.neighbors.size()
        megabytes += extra / 1e6
        low, high = 0, None  # doubling, then halving the gap to within 5%
        while high is None or high - low > max(1, high // 20):
            effort = max(16, 2 * low) if high is None else (low + high) // 2
            faiss.ParameterSpace().set_index_parameter(index, knob, effort)
            reached = recall(index.search(queries, K)[1], truth) >= target
            low, high = (low, effort) if reached else (effort, high)
            high = low if low >= MOST_EFFORT else high
        faiss.ParameterSpace().set_index_parameter(index, knob, high)
        setting = f", {knob} {high}"
    return index, description + setting, seconds, megabytes


def compare(index, vectors, queries, truth, peers):
    """Ours gives case records and the peers bare ids. Each round times ours, then the peer."""
    ours = recall(numbers(index.search(queries, K)), truth)
    print(f"\nAt {len(vectors):,} cases our recall@10 is {ours:.3f}.")
    print(
        "\n| Peer | Recall@10 | Build, s | Memory, MB | Median, ms | Queries/s, batched "
        "| Ours is faster by: one at a time | batched |\n" + "|---" * 8 + "|"
    )
    lists = 2 * int(len(vectors) ** 0.5)
    for name in peers:
        description = {"flat": "Flat", "ivf": f"IVF{lists},Flat", "hnsw": "HNSW32"}[name]
        other, label, seconds, megabytes = peer(description, vectors, queries, truth, ours)
        singly = queries[: 20 if name == "flat" else 200]
        rounds = np.array(
            [
                [
                    [
                        np.median(latencies(lambda query, one=one: one.search(query, K), singly)),
                        timed(one.search, queries, K)[0],
                    ]
                    for one in (index, other)
                ]
                for _ in range(1 if name == "flat" else ROUNDS)
            ]
        )
        median, batch = np.median(rounds[:, 1], axis=0)
        ratios = [
            f"{np.median(ratio):.2f} ({ratio.min():.2f} to {ratio.max():.2f})"
            for ratio in (rounds[:, 1] / rounds[:, 0]).T
        ]
        print(
            f"| {label} | {recall(other.search(queries, K)[1], truth):.3f} | {seconds:.0f} "
            f"| {megabytes:,.0f} | {median:.2f} | {len(queries) / batch:,.0f} "
            f"| {ratios[0]} | {ratios[1]} |"
        )
        del other


def run(real, sizes, hnsw_at, scratch):
    random = np.random.default_rng(0)
    rows = real.read(["embedding", "thumbnail"]).drop_null()
    embeddings = pc.list_flatten(rows["embedding"]).to_numpy().reshape(len(rows), -1)
    queries, kept = np.split(random.permutation(unit_length(embeddings)), [QUERIES])
    vectors, components = draw_like(kept, max(sizes) + ADDED, random)
    records, thumbnails = made_up_records(components, random), rows["thumbnail"].combine_chunks()
    results, folder, table = scratch / "results", scratch / "index", scratch / "cases.parquet"

    def grow_to(size):
        extend_results(results, real, vectors, size, thumbnails, random)
        records[:size].to_parquet(table)
        return dermray.Tables(labels=table)

    print(f"{processor()}; {len(kept):,} real vectors of width {kept.shape[1]}, the rest drawn")
    print(
        "\n| Cases | Build, s | Open, s | Median, ms | 99th, ms | Queries/s, batched | Recall@10 "
        "| as recorded | Memory, MB | Mapped records, MB | Flat, MB | Add 1,000, s "
        "| It wrote, MB |\n" + "|---" * 13 + "|"
    )
    for size in sizes:
        building = timed(dermray.build_index, results, folder, grow_to(size))[0]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            opening, median, slowest, memory = fresh.submit(
                as_a_new_process, folder, queries
            ).result()
        index, before = open_index(folder), files(folder)
        truth = faiss.knn(queries, vectors[:size], K)[1]
        found = recall(numbers(index.search(queries, K)), truth)
        rate = len(queries) / timed(index.search, queries, K)[0]
        adding = timed(dermray.add_to_index, folder, results, grow_to(size + ADDED))[0]
        written = sum(mb for name, mb in files(folder).items() if name not in before)
        mapped = sum(mb for name, mb in before.items() if name.endswith(".arrow"))
        print(
            f"| {size:,} | {building:.0f} | {opening:.2f} | {median:.2f} | {slowest:.2f} "
            f"| {rate:,.0f} | {found:.3f} | {index.recall:.3f} | {memory:.0f} | {mapped:.0f} "
            f"| {vectors[:size].nbytes / 1e6:,.0f} | {adding:.1f} | {written:.1f} |"
        )
        if size == hnsw_at:  # an open index outlives its files, so this can wait until last
            for_hnsw = index, vectors[:size], queries, truth
    print(f"\nAt {size:,} cases: {index.manifest.compression!r}")
    print(f"Erasing a patient: {timed(dermray.remove_from_index, folder, patients='P7')[0]:.1f} s")
    measure_filters(index, vectors, queries[:200])
    compare(index, vectors[:size], queries, truth, ["ivf", "flat"])
    compare(*for_hnsw, ["hnsw"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--hnsw-at", type=int, help="one of the sizes")
    parser.add_argument("--scratch")
    given = parser.parse_args()
    if (hnsw_at := given.hnsw_at or min(given.sizes)) not in given.sizes:
        parser.error("--hnsw-at must be one of --sizes")
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory(dir=given.scratch) as scratch:
        run(open_results(given.results), sorted(given.sizes), hnsw_at, Path(scratch))
