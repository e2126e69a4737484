"""A server that refuses one huge request, while the small ones beside it go on.

A client sends a number of points, and gets their mean distance from each other. That takes memory
in proportion to the square of the number. Run this file to see five clients call at once.
"""

import asyncio

import numpy as np

import vmmem


def mean_distance(count: int) -> float:
    """Ordinary NumPy code, which knows nothing of vmmem."""
    points = np.linspace(0, 1, count)
    return float(np.abs(points[:, None] - points).mean())


async def answer(count: int) -> str:
    budget = vmmem.PooledAllocator("cpu", limit="64MiB")
    try:
        with vmmem.use_allocator(budget, hosts=True):
            return f"200 {await asyncio.to_thread(mean_distance, count):.2f}"
    except Exception as error:
        if not vmmem.is_out_of_memory(error):
            raise
        return "413 too large"


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    line = (await reader.readline()).strip()
    count = int(line) if line.isdigit() and len(line) < 10 else 0
    writer.write((await answer(count) if count else "400 not a number of points").encode())
    writer.close()
    await writer.wait_closed()


async def call(port: int, count: int) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{count}\n".encode())
    reply = await reader.read()
    writer.close()
    await writer.wait_closed()
    return f"{count} points: {reply.decode()}"


async def main() -> None:
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        calls = [call(port, count) for count in (300, 1000, 20_000, 500, 800)]
        print(*await asyncio.gather(*calls), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
