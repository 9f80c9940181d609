"""A live world that takes its steps and programs from its caller: for a test, a shell or a game."""
