import subprocess
import sys

import pytest

import dermray

# Each fork is a process that has never run OpenVINO. Unguarded, one in four of them hangs.
FORKS = """
import os, signal, sys
import numpy as np
from dermray.model.folder import open_model
from dermray.model.runtimes.openvino import OpenVinoRuntime

model = open_model(sys.argv[1])
backbone = model.spec.members[0].backbone
view = np.zeros((backbone.image_size, backbone.image_size, 3), np.uint8)
sys.setswitchinterval(1e-5)
for _ in range(16):
    if not (child := os.fork()):
        signal.alarm(30)
        runtime = OpenVinoRuntime(model, backbone, "fp32", 4)
        for future in [runtime.submit(view) for _ in range(4)]:
            future.result()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_threads_that_start_together_never_deadlock_openvino(tiny_model):
    pytest.importorskip("openvino")
    dermray.load(tiny_model, runtime="openvino")  # converts it
    subprocess.run([sys.executable, "-c", FORKS, tiny_model], check=True)
