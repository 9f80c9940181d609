"""The user's side of a pseudo-terminal."""

import os
import re
import select


class Terminal:
    def __init__(self, master):
        self.master = master
        self.unread = b""

    def type(self, keys):
        os.write(self.master, keys.encode(errors="surrogateescape"))

    def expect(self, pattern, wait_s=60):
        """Returns all that was shown up to the end of the match."""
        while not (match := re.search(pattern.encode(), self.unread)):
            assert select.select([self.master], [], [], wait_s)[0], f"no {pattern!r} in {self.unread!r}"
            self.unread += os.read(self.master, 4096)
        shown, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return shown.decode(errors="replace")
