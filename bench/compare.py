#!/usr/bin/env python3
"""Times ferry beside NIXL and Mooncake on this host, and prints a table.

It uses whichever of the packages ferry, nixl and mooncake are installed, and the
ferry command if it is on PATH. Every case is checked byte for byte first. The
peers run with each of the settings in engines.py, and the table shows their best.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from engines import ROUTES, Setting, settings
from measure import SHAPES, TUNED, measure

Result = dict[str, Any]
COLUMNS = ["ferry Go", "ferry C", "ferry Python", "NIXL", "Mooncake"]


def child(out: Connection, setting: Setting, route: str, args: argparse.Namespace) -> None:
    os.setsid()
    os.environ.update(setting.env)
    os.dup2(2, 1)  # the peers log to standard output
    for result in measure(setting, ROUTES[route], args.shapes, args.ops, args.seconds):
        out.send(result)
    out.close()


def from_python(setting: Setting, route: str, args: argparse.Namespace) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    results, out = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(out, setting, route, args))
    process.start()
    out.close()
    try:
        with suppress(EOFError):
            while results.poll(args.patience):
                yield results.recv()
            print(f"{setting.engine} ({setting.name}) is stuck on {route}", file=sys.stderr)
    finally:
        assert process.pid
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its targets
        process.join()


def from_go(route: str, args: argparse.Namespace) -> Iterator[Result]:
    names = {(s.size, s.count): name for name in args.shapes if (s := SHAPES[name]).plain}
    if not names or not shutil.which("ferry"):
        return
    r = ROUTES[route]
    cases = ",".join(f"{size}x{count}:{'s' if count > 1 else 'c'}" for size, count in names)
    command = ["ferry", "bench", "--json", "--local", r.local, "--remote", r.remote, "--cases", cases]
    command += ["--op", ",".join(args.ops), f"--seconds={3 * args.seconds}", f"--plaintext={r.plaintext}"]
    command += ["--backend=tcp"] * r.tcp + ["--mode=thread"] * r.one_process
    for line in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines():
        case = json.loads(line)
        shape = names[case["size"], case["count"]]
        yield {"engine": "ferry Go", "setting": "default", "shape": shape, "op": case["op"], **case["prepped"]}


def table(results: list[Result]) -> Iterator[str]:
    rows: dict[tuple[str, str, str], dict[str, Result]] = {}
    for r in results:
        row = rows.setdefault((r["route"], r["shape"], r["op"]), {})
        row[r["engine"]] = min(r, row.get(r["engine"], r), key=lambda each: each["p50_us"])
    yield "Each cell is the median in µs (p99 in µs, CPU seconds per GB).\n"
    yield "| route | shape | op | " + " | ".join(COLUMNS) + " | best peer ÷ ferry Python |"
    yield "|---" * (len(COLUMNS) + 4) + "|"
    for key, row in rows.items():
        peers = [row[name]["p50_us"] for name in COLUMNS[3:] if name in row]
        ratio = f"{min(peers) / row['ferry Python']['p50_us']:.1f}x" if peers and "ferry Python" in row else ""
        yield "| " + " | ".join([*key, *(cell(row.get(name)) for name in COLUMNS), ratio]) + " |"


def cell(r: Result | None) -> str:
    def figure(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    if r and "p99_us" in r:
        return f"{figure(r['p50_us'])} ({figure(r['p99_us'])}, {r['cpu_s_per_GB']:.2g})"
    return figure(r["p50_us"]) if r else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=["host", "tcp"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=TUNED)
    parser.add_argument("--ops", nargs="+", choices=["write", "read"], default=["write", "read"])
    parser.add_argument("--engines", nargs="+", choices=["go", "ferry", "nixl", "mooncake"])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each case")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which an engine counts as stuck")
    parser.add_argument("--json", type=Path, help="also append every result to this file")
    args = parser.parse_args()
    os.environ.update(FERRY_LISTEN="127.0.0.1:0", UCX_NET_DEVICES="lo")

    results = []
    for route in args.routes:
        runs = [from_go(route, args)] if "go" in (args.engines or ["go"]) else []
        runs += [
            from_python(s, route, args) for s in settings(ROUTES[route]) if s.engine in (args.engines or [s.engine])
        ]
        for run in runs:
            for result in run:
                results.append({"route": route, **result})
                if args.json:
                    with args.json.open("a") as file:
                        print(json.dumps(results[-1]), file=file)
    print(*table(results), sep="\n")


if __name__ == "__main__":
    main()
