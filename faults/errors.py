"""The two ways a run can be refused. They stay apart from "the tunnel failed", which is a verdict."""


class InputError(Exception):
    """A file or argument is wrong. The message says where, what, and what to do."""


class HostError(Exception):
    """This machine cannot run the lab. The message names the cause and the fix."""
