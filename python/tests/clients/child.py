"""A process for tests that could hang or crash it."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import time
import traceback
from concurrent.futures import ProcessPoolExecutor


def _run(seconds, function, args):
    faulthandler.dump_traceback_later(seconds)
    try:
        return function(*args)
    except BaseException:  # pytest's failures are not Exceptions
        raise RuntimeError(traceback.format_exc()) from None  # as text, since not every exception can be unpickled
    finally:
        faulthandler.cancel_dump_traceback_later()


class Child:
    """It runs functions on its main thread, and keeps its globals from one to the next.

    One that overruns its time prints every thread's stack, and the process is killed.
    """

    def __init__(self, name, seconds):
        self.name, self.seconds, self.failed = name, seconds, False
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)
        self._pool.submit(int)  # starts the process
        (self._process,) = self._pool._processes.values()

    def begin(self, function, *args, seconds=None):
        """Starts a call, and returns a function that waits for its result."""
        seconds = seconds or self.seconds
        future = self._pool.submit(_run, seconds, function, args)

        def result():
            try:
                return future.result(seconds + 5)
            except Exception as error:
                self.failed = True
                error.add_note(f"in {function.__name__}, in the process {self.name!r}, which was given {seconds} s")
                if not future.done():
                    self.kill()
                raise

        return result

    def call(self, function, *args):
        return self.begin(function, *args)()

    def kill(self):
        """Sends SIGKILL, and returns once the process has gone."""
        self._process.kill()
        assert multiprocessing.connection.wait([self._process.sentinel], 30), f"{self.name} outlived SIGKILL"
        self._pool.shutdown(wait=False, cancel_futures=True)


def eventually(condition, seconds):
    """Returns whether the condition came true in time."""
    end = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.002)
    return bool(met)
