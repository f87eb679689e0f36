"""Sends requests to a real server all at once, and watches its memory, its health and its process."""

import asyncio
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tests.support.server import Server

_PIECE = 2**16


@dataclass
class Answer:
    status: int
    seconds: float
    # The start of the body.
    text: str


@dataclass
class Watch:
    peak_bytes: int = 0
    slowest_health: float = 0.0
    unhealthy: int = 0
    was_replaced: bool = False


def encoded(path, body):
    """A whole request. The body may be bytes already."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"{head}\r\n\r\n".encode() + data


async def _send(port, request):
    started = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def upload():
        with suppress(OSError):
            for start in range(0, len(request), _PIECE):
                writer.write(request[start : start + _PIECE])
                await writer.drain()

    uploading, reply = asyncio.create_task(upload()), b""
    with suppress(OSError):
        while piece := await reader.read(2**20):
            reply = reply if len(reply) > 4096 else reply + piece[:4096]
    uploading.cancel()
    writer.transport.abort()
    text = reply.partition(b"\r\n\r\n")[2].decode(errors="replace")
    return Answer(int(reply[9:12] or 0), time.monotonic() - started, text)


def send_at_once(server: Server, requests) -> list[Answer]:
    async def together():
        return await asyncio.gather(*(_send(server.port, request) for request in requests))

    return asyncio.run(together())


def post(server: Server, path, body) -> Answer:
    return send_at_once(server, [encoded(path, body)])[0]


def statuses(answers):
    return dict(Counter(answer.status for answer in answers))


@contextmanager
def watching(server: Server):
    watch, done, process = Watch(), threading.Event(), server.server_process()

    def memory():
        processes, listed_at = [], 0.0
        while not done.wait(0.01):
            if time.monotonic() - listed_at > 0.1:
                processes, listed_at = server.processes(), time.monotonic()
            total = 0
            for each in processes:
                with suppress(psutil.Error):
                    # Between its fork and its exec, a child shows its parent's memory as its own.
                    if each == process or each.cmdline() != process.cmdline():
                        total += each.memory_info().rss
            watch.peak_bytes = max(watch.peak_bytes, total)

    def health():
        while not done.wait(0.1):
            started = time.monotonic()
            watch.unhealthy += server.health() != 200
            watch.slowest_health = max(watch.slowest_health, time.monotonic() - started)

    threads = [threading.Thread(target=target) for target in (memory, health)]
    for thread in threads:
        thread.start()
    try:
        yield watch
    finally:
        done.set()
        for thread in threads:
            thread.join()
        watch.was_replaced = not process.is_running()
