"""The command group, and the exit code of each kind of error."""

import atexit
import gc
from typing import Any

import click

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.exits import INTERRUPTED
from vpnlab.base.streams import guarded_streams
from vpnlab.cli import audit, browse, challenge, diagnose, doctor, hunt, relay, run, shell
from vpnlab.cli.ending import tell
from vpnlab.jobs.arguments import refuse_secrets


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, HostError, click.ClickException) as error:
            with guarded_streams():
                ctx.exit(tell(error))
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        refuse_secrets(args)  # click's own errors repeat what they were given
        return super().resolve_command(ctx, args)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vpnlab")
def main() -> None:
    """Break a WireGuard tunnel on purpose, and see with evidence whether the client held up.

    \b
    Exit codes: 0 passed; 1 a check failed; 2 bad arguments or input;
    3 nothing failed, but the lab could not run or could not tell;
    128 plus its number after a signal.
    """
    atexit.register(gc.freeze)  # spares the interpreter a last search of the whole heap


for command in (
    audit.audit,
    audit.harden,
    run.run,
    run.judge,
    browse.list_cases,
    browse.describe,
    diagnose.diagnose,
    doctor.doctor,
    relay.relay,
    relay.ctl,
    shell.shell,
    challenge.challenge,
    challenge.starters,
    challenge.authored,
    hunt.hunt,
    hunt.triage,
):
    main.add_command(command)
