"""The base of the streams that tamper with what a real connection receives."""

from vpnlab.peers.network import Stream


class PassesOn:
    """Does all else as the real connection does."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.local = stream.local

    async def send(self, data: bytes) -> int:
        return await self._stream.send(data)

    def send_eof(self) -> None:
        self._stream.send_eof()

    def close(self) -> None:
        self._stream.close()

    def abort(self) -> None:
        self._stream.abort()
