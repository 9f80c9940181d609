"""The UDP relay between client and peer, and its control."""
