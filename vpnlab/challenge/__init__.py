"""The game: a world with one hidden fault or none, in which a player and a tool each name what is wrong."""
