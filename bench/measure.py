"""The shapes of request, and how one engine is checked and timed on them."""

import ctypes
import mmap
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from engines import Array, Mooncake, Nixl, Route, Setting, Start


@dataclass(frozen=True)
class Shape:
    """Count blocks, picked at random on each side from a pool of twice as many."""

    size: int
    count: int
    ragged: bool = False  # lengths from 1 to size
    skew: int = 0  # the local and remote blocks start this far and twice as far into their slots
    regions: int = 1
    raw: bool = False  # made from lists, and not from indices
    requests: int = 1  # in flight together, which share the blocks
    peers: int = 1
    behind: bool = False  # only one more block is timed, posted behind the rest
    pause: float = 0  # before each transfer, so that every thread has parked

    @property
    def plain(self) -> bool:
        return self == Shape(self.size, self.count)

    @property
    def pitch(self) -> int:
        return self.size + 2 * self.skew

    @property
    def slots(self) -> int:
        return 1 if self.count == 1 else 2 * self.count


SHAPES = {
    "4K": Shape(4 << 10, 1),
    "1M": Shape(1 << 20, 1),
    "64M": Shape(64 << 20, 1),
    "32Kx4096": Shape(32 << 10, 4096),
    "4Kx4096": Shape(4 << 10, 4096),
    "512x16384": Shape(512, 16384),
    "32Kx32768": Shape(32 << 10, 32768),
    "18Kx4096": Shape(18 << 10, 4096),
    "256x1.3M": Shape(256, 1_310_720),
    "odd": Shape(16_411, 4096, skew=3),
    "mixed": Shape(32 << 10, 4096, ragged=True),
    "160-regions": Shape(32 << 10, 4000, regions=160),
    "100k-regions": Shape(1024, 50_000, regions=100_000),
    "raw-lists": Shape(32 << 10, 4096, raw=True),
    "64-in-flight": Shape(32 << 10, 4096, requests=64),
    "8-peers": Shape(32 << 10, 4096, requests=8, peers=8),
    "small-behind": Shape(32 << 10, 4096, behind=True),
    "parked": Shape(4 << 10, 1, pause=0.005),
}
TUNED = list(SHAPES)[:6]


def pattern(seed: int, size: int) -> Array:
    words = np.arange(seed << 40, (seed << 40) + (size + 7) // 8, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)[:size]


class Side:
    """An engine and its pool, from mmap or cuMemAlloc."""

    def __init__(self, setting: Setting, route: Route, kind: str, size: int) -> None:
        self.kind, self.regions = kind, 0
        if "vram" in (route.local, route.remote):  # NIXL's fast paths need a context on both sides
            self.cuda, context, base = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
            self.call("cuInit", 0)
            self.call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), 0)
            self.call("cuCtxSetCurrent", context.value or 0)
        if kind == "vram":
            self.call("cuMemAlloc_v2", ctypes.addressof(base), size)
            self.base = base.value
        else:
            self.host = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
            self.base = self.host.ctypes.data
        self.size, self.engine = size, Mooncake(setting) if setting.engine == "mooncake" else Nixl(setting)

    def call(self, name: str, *args: int) -> None:
        if code := self.cuda[name](*map(ctypes.c_uint64, args)):
            raise RuntimeError(f"{name} returned {code}")

    def register(self, shape: Shape) -> tuple[int, bytes]:
        """Returns the pool's address and the engine's metadata."""
        if not self.regions:
            each = self.size if shape.regions == 1 else shape.slots * shape.pitch // shape.regions
            self.engine.register(self.kind, rows(self.base, shape.regions, each, each))
            self.regions = shape.regions
        return self.base, self.engine.card()

    def deregister(self) -> None:
        if self.regions:
            self.engine.deregister()
        self.regions = 0

    def fill(self, seed: int, size: int) -> None:
        data = pattern(seed, size)
        if self.kind == "vram":
            self.call("cuMemcpyHtoD_v2", self.base, data.ctypes.data, size)
            self.call("cuCtxSynchronize")
        else:
            self.host[:size] = data

    def verify(self, shape: Shape, seeds: list[int], skews: list[int], picks: list[Array], lengths: Array) -> bool:
        """Each pair has this side's value, and then the source's."""
        want, source = (pattern(seed, shape.slots * shape.pitch).reshape(shape.slots, -1) for seed in seeds)
        moved = source[picks[1], skews[1] : skews[1] + shape.size]
        if shape.ragged:
            moved = np.where(np.arange(shape.size) < lengths[:, None], moved, want[picks[0]])
        want[picks[0], skews[0] : skews[0] + shape.size] = moved
        if self.kind == "dram":
            return np.array_equal(self.host[: want.size], want.ravel())
        self.call("cuMemcpyDtoH_v2", source.ctypes.data, self.base, want.size)
        return np.array_equal(source, want)

    def cpu(self) -> float:
        return time.process_time()


def rows(base: int, count: int, pitch: int, size: int) -> Array:
    table = np.zeros((count, 3), np.uint64)
    table[:, 0], table[:, 1] = base + np.arange(count, dtype=np.uint64) * np.uint64(pitch), size
    return table


def serve(pipe: Connection, setting: Setting, route: Route, size: int) -> None:
    side = Side(setting, route, route.remote, size)
    while True:
        while side.engine.polls and not pipe.poll():
            for _ in range(200):
                side.engine.poll()
        try:
            name, args = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(side, name)(*args))


class Remote:
    """A Side in another process."""

    def __init__(self, *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, *args), daemon=True).start()
        theirs.close()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            self.pipe.send((name, args))
            return self.pipe.recv()

        return call


def sample(once: Callable[[], int], seconds: float, size: int, cpu: Callable[[], float]) -> dict[str, float]:
    end = time.perf_counter() + seconds / 10
    while time.perf_counter() < end and once() < seconds * 1e9:
        pass
    before, end = cpu(), time.perf_counter() + seconds
    times = [once()]
    while time.perf_counter() < end:
        times.append(once())
    p50, p99 = np.percentile(times, [50, 99], method="higher") / 1e3
    return {"p50_us": p50, "p99_us": p99, "n": len(times), "cpu_s_per_GB": (cpu() - before) / (len(times) * size / 1e9)}


class Run:
    def __init__(self, setting: Setting, route: Route, size: int) -> None:
        self.setting, self.route, self.size = setting, route, size
        self.targets: list[Any] = [] if route.one_process else [Remote(setting, route, size)]
        self.us = Side(setting, route, route.local, size)
        self.targets = self.targets or [Side(setting, route, route.remote, size)]
        self.met: list[tuple[int, Any]] = []  # the address and the name of each target
        self.seed = 0

    def meet(self, shape: Shape) -> float:
        """Returns the seconds that it took to register and to load metadata, if any was needed."""
        while len(self.targets) < shape.peers:
            self.targets.append(Remote(self.setting, self.route, self.size))
        for target in self.targets:
            target.cpu()  # this waits for it to start
        if self.us.regions != shape.regions:
            while self.met:
                self.us.engine.forget(self.met.pop()[1])
            for side in [self.us, *self.targets]:
                side.deregister()
        began = time.perf_counter()
        if not self.met:
            self.us.register(shape)
        for target in self.targets[len(self.met) : shape.peers]:
            base, card = target.register(shape)
            self.met.append((base, self.us.engine.meet(card)))
        return time.perf_counter() - began

    def case(self, shape: Shape, op: str, seconds: float) -> Iterator[dict[str, Any]]:
        fresh = self.us.regions != shape.regions
        set_up, engine, rng = self.meet(shape), self.us.engine, np.random.default_rng(1)
        targets = self.targets[: shape.peers]
        picks = [rng.permutation(shape.slots)[: shape.count] for _ in range(2)]
        lengths = rng.integers(1, shape.size + 1, shape.count) if shape.ragged else np.full(shape.count, shape.size)
        parts = np.array_split(np.arange(shape.count), [1] if shape.behind else shape.requests)
        idle = targets[0].engine.poll if self.route.one_process and engine.polls else None
        engine.overlapping = len(parts) > 1
        starts: list[Start] = []
        for i, part in enumerate(parts):
            base, name = self.met[i % shape.peers]
            pools = [
                rows(at, shape.slots, shape.pitch, shape.size)
                for at in (self.us.base + shape.skew, base + 2 * shape.skew)
            ]
            for pool, pick in zip(pools, picks, strict=True):
                pool[pick, 1] = lengths
            starts.append(engine.prepare(op, self.route, name, pools, [pick[part] for pick in picks], shape.raw, idle))

        def once() -> int:
            if shape.pause:
                time.sleep(shape.pause)
            large = starts[1]() if shape.behind else None
            start = time.perf_counter_ns()
            if large or len(starts) == 1:
                starts[0]()()
            else:
                for finish in [each() for each in starts]:
                    finish()
            took = time.perf_counter_ns() - start
            if large:
                large()
            return took

        self.seed += 2
        self.us.fill(self.seed, shape.slots * shape.pitch)
        for target in targets:
            target.fill(self.seed + 1, shape.slots * shape.pitch)
        first = once()
        ends = [(self.seed, shape.skew, picks[0]), (self.seed + 1, 2 * shape.skew, picks[1])]
        seeds, skews, moved = zip(*(ends if op == "read" else ends[::-1]), strict=True)
        for i, side in enumerate([self.us] if op == "read" else targets):
            part = parts[i] if op == "write" and shape.peers > 1 else np.arange(shape.count)
            if not side.verify(shape, list(seeds), list(skews), [pick[part] for pick in moved], lengths[part]):
                raise RuntimeError("the wrong bytes arrived")

        def cpu() -> float:
            return float(self.us.cpu() + sum(target.cpu() for target in targets if not self.route.one_process))

        if fresh and shape.regions > 1:
            yield {"engine": engine.label, "op": "register and load", "p50_us": set_up * 1e6}
        if self.seed == 2:
            yield {"engine": engine.label, "op": "first transfer", "p50_us": first / 1e3}
            whole = (engine.start_up + set_up) * 1e6 + first / 1e3
            yield {"engine": engine.label, "op": "new agent to first transfer", "p50_us": whole}
        yield {"engine": engine.label, "op": op, **sample(once, seconds, int(lengths.sum()), cpu)}
        if shape.plain and (in_c := engine.from_c()):
            yield {"engine": "ferry C", "op": op, **sample(in_c, seconds, int(lengths.sum()), cpu)}


def measure(
    setting: Setting, route: Route, shapes: list[str], ops: list[str], seconds: float
) -> Iterator[dict[str, Any]]:
    run = Run(setting, route, max(SHAPES[name].slots * SHAPES[name].pitch for name in shapes))
    for name in shapes:
        for op in ops:
            try:
                for result in run.case(SHAPES[name], op, seconds):
                    yield {"setting": setting.name, "shape": name, **result}
            except Exception as error:  # the other cases may still work
                print(f"{setting.engine} ({setting.name}) failed on {name}, {op}: {error!r}", file=sys.stderr)
