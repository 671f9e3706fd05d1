"""Decoding in child processes, so that a file that crashes or hangs one costs only itself."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue

from dermray.errors import ImageError, StorageError
from dermray.images.decoding import Photo, decode, pixel_budget
from dermray.images.limits import check_bytes

# Far beyond the slowest honest file on a busy machine.
PATIENCE_SECONDS = 30
_SECONDS_A_MEGAPIXEL = 2
# glibc would hand each photo's pixels back to the kernel, and fault them in again.
_KEEP_FREED_PIXELS = {
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}


class Decoders:
    """Up to `count` processes, started as they are needed. Any thread may call `decode`."""

    def __init__(self, count: int) -> None:
        self._idle: LifoQueue[_Child | None] = LifoQueue()
        for _ in range(count):
            self._idle.put(None)

    def decode(self, data: bytes, short_side: int | None = None) -> Photo:
        check_bytes(len(data))
        # A file is blamed only once it has ended a fresh process too.
        for _ in range(2):
            child, reusable = self._idle.get(), None
            try:
                child = child or _Child()
                reply = child.decode(data, short_side)
                reusable = None if reply is None else child
            finally:
                self._idle.put(reusable)
            if isinstance(reply, Photo):
                return reply
            if reply is not None:
                raise reply
            status = child.process.wait()
        if status == -signal.SIGKILL:
            raise StorageError("the decoder was killed, most likely for want of memory")
        verb = "hangs" if status == -signal.SIGALRM else "crashes"
        raise ImageError(f"the file {verb} the decoder")


class _Child:
    def __init__(self) -> None:
        self._parent_end, child_end = Pipe()
        with child_end:
            arguments = [str(child_end.fileno()), str(PATIENCE_SECONDS)]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                env=_KEEP_FREED_PIXELS
                | dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, sys.path))),
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        weakref.finalize(self, _end, self.process)
        self._parent_end.recv()  # a failure to start must not be taken for a bad file

    def decode(self, data: bytes, short_side: int | None) -> Photo | ImageError | None:
        """None if the process died."""
        with suppress(EOFError, OSError), ExitStack() as held:
            self._parent_end.send(short_side)
            self._parent_end.send_bytes(data)
            while isinstance(reply := self._parent_end.recv(), int):
                held.enter_context(pixel_budget.holding(reply))
                self._parent_end.send("go on")
            return reply
        return None


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _serve(parent: Connection, patience: int) -> None:
    """The child's life. An alarm that nothing handles ends it even inside native code."""

    @contextmanager
    def holding(pixels: int) -> Iterator[None]:
        signal.alarm(0)
        parent.send(pixels)
        parent.recv()
        signal.alarm(patience + _SECONDS_A_MEGAPIXEL * pixels // 10**6)
        yield

    def answer(short_side: int | None, data: bytes) -> Photo | ImageError:
        signal.alarm(patience)
        try:
            return decode(data, short_side, holding)
        except ImageError as error:
            return error
        finally:
            signal.alarm(0)

    with suppress(EOFError, OSError):  # the parent has gone
        parent.send("ready")
        while True:
            parent.send(answer(parent.recv(), parent.recv_bytes()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
