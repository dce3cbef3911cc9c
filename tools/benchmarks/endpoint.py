"""`python -m benchmarks.endpoint PORT`: takes a while over each webhook, and tallies it as it answers.

It shares the processors with the workers, so it reads no more of HTTP than it must.
"""

import asyncio
import json
import re
import sys
from contextlib import closing, suppress

from benchmarks.recorder import record
from benchmarks.settings import ENDPOINT_SECONDS
from harness.waiting import LOOPBACK

LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while length := LENGTH.search(await reader.readuntil(b"\r\n\r\n")):
            body = json.loads(await reader.readexactly(int(length[1])))
            await asyncio.sleep(ENDPOINT_SECONDS)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            record(0, body["data"]["number"])


async def _serve(port: int) -> None:
    server = await asyncio.start_server(_answer, LOOPBACK, port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
