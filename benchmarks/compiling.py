"""What OpenVINO's own cache of compiled models would save at start-up, in fresh processes.

python -m benchmarks.compiling [--model M]
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import openvino as ov

from benchmarks.timing import processor, seconds_of, spread
from dermray.model.folder import open_model
from dermray.model.runtimes import usable_cores
from dermray.model.runtimes.openvino import compile_settings, convert, precisions


def first_answer(graph, side, settings):
    """Given a path, OpenVINO need neither read nor hash a graph that it has cached."""
    compiled = ov.Core().compile_model(graph, "CPU", settings)
    compiled(np.zeros((1, side, side, 3), np.uint8))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = open_model(options.model)
    backbone = model.spec.members[0].backbone
    graph, settings = convert(model, backbone), compile_settings(precisions()[0], usable_cores())

    def in_new_process(more):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            arguments = graph, backbone.image_size, settings | more
            return fresh.submit(seconds_of, first_answer, *arguments).result()

    with tempfile.TemporaryDirectory() as folder:
        filling = in_new_process(cached := {"CACHE_DIR": folder})
        rounds = [(in_new_process({}), in_new_process(cached)) for _ in range(options.repeats)]
    plain, warm = np.transpose(rounds)
    print(f"{processor()}; {options.model}; seconds from the graph's file to the first answer")
    print(f"as it is: {spread(plain)}; with CACHE_DIR: {spread(warm)}, and {filling:.2f} to fill")


if __name__ == "__main__":
    main()
