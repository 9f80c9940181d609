"""Client files: how to start a client, and what it promises. The shipped ones lie in this folder."""
