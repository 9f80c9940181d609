"""These rows test what an initiator does with responses, and how a new session comes into use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from vpnlab.peers.script.peer import ScriptedPeer
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import (
    BAD_MAC1S,
    COPY_S,
    bad_responses,
    came_home,
    finish_handshake,
    is_dropped,
    makes_no_session,
    quiet_session,
    spoiled_response,
    was_fast_enough,
)
from vpnlab.peers.script.wire import AWAY, Message, Session, flip
from vpnlab.peers.wireguard.noise import KEY_BYTES

_MAC1 = -20
_RESPONSE_RECEIVER, _RESPONSE_TAG = 11, 50
_LOST_RESPONSES = 8
"""boringtun keeps its sessions in a ring of this many slots, so the last handshake lands on the session in use."""
_OPEN_S = 4.0
"""A response that is sent within this time of an initiation is handled before a retry replaces the initiation."""


def _with_bad_mac1(peer: ScriptedPeer, initiation: Message) -> dict[str, Session]:
    return {what: spoiled_response(peer, initiation, spoil) for what, spoil in BAD_MAC1S.items()}


def _with_bad_tag(peer: ScriptedPeer, initiation: Message) -> dict[str, Session]:
    bad_tag = spoiled_response(peer, initiation, lambda data: peer.with_mac1(flip(data, _RESPONSE_TAG)))
    bad_index = spoiled_response(peer, initiation, lambda data: peer.with_mac1(flip(data, _RESPONSE_RECEIVER)))
    return {"a bad tag": bad_tag, "another index": bad_index}


def _with_wrong_key(peer: ScriptedPeer, initiation: Message) -> dict[str, Session]:
    keys = {"a wrong preshared key": peer.random.randbytes(KEY_BYTES), "no preshared key": bytes(KEY_BYTES)}
    return {
        what: peer.response(initiation, preshared_key=key) for what, key in keys.items() if key != peer.preshared_key
    }


@row("§5.3", role="initiator", number=31)
async def response_bad_mac1(peer: ScriptedPeer) -> None:
    """A response with a bad mac1 makes no session."""
    initiation = await peer.their_initiation()
    await makes_no_session(peer, initiation, _with_bad_mac1(peer, initiation))


@row("§5.4.3", role="initiator", number=32)
async def response_bad_tag(peer: ScriptedPeer) -> None:
    """A response with a bad tag or for another index makes no session."""
    initiation = await peer.their_initiation()
    await makes_no_session(peer, initiation, _with_bad_tag(peer, initiation))


async def _sends_in_a_session(peer: ScriptedPeer, within_s: float) -> Message | None:
    since = peer.now()
    peer.make_send()
    return await peer.next_message(lambda message: message.inner, since=since, within_s=within_s)


async def _rekeys_undisturbed(peer: ScriptedPeer, counters: int) -> None:
    """Run the control for a rekey that failed: one without bad responses must work, after as many counters."""
    session = await peer.any_session()
    for _ in range(counters):
        peer.send(session.seal())
    await peer.confirm(await peer.new_session(restart=False))


@row("§5.1, §5.2, §5.3, §5.4.3", role="initiator", number=32)
async def bad_response_in_rekey(peer: ScriptedPeer) -> None:
    """During a rekey, too, a bad response makes no session, and leaves the handshake, session and endpoint alone."""
    used = (peer.current or await peer.any_session()).next_counter
    initiation = await peer.their_initiation(restart=False)
    peer.silent = True  # An implementation that rekeys because of silence may stop if it hears from the peer.
    had_session = await _sends_in_a_session(peer, 0.5)
    builders = _with_bad_mac1, _with_bad_tag, _with_wrong_key
    responses = {what: session for build in builders for what, session in build(peer, initiation).items()}
    began = peer.now()
    async with bad_responses(peer, responses):
        for port in AWAY:
            peer.send(forged := responses["a bad tag"].handshake, port)
        await peer.pause()
        since = peer.now()
        kept_session = had_session and await _sends_in_a_session(peer, 1)
        in_time = peer.now() - initiation.at < _OPEN_S
        peer.silent = False
        was_open = await finish_handshake(peer, initiation)
    if kept_session:
        came_home(peer, kept_session, after="a response with a bad tag", packet=forged)
    costly = len(responses) - len(BAD_MAC1S) + len(AWAY)
    if had_session:
        if not kept_session:
            await was_fast_enough(peer, costly, since + 1 - began)
        peer.expect("data in the session in use after bad responses", kept_session, since=since)
    peer.control("a valid response before the retry was due", was_open or in_time)
    if not was_open:
        await _rekeys_undisturbed(peer, used)
        await was_fast_enough(peer, costly + 1, initiation.at + _OPEN_S - began)
    peer.expect("a session from the real response after bad ones", was_open, since=since)


@row("§5.1", role="initiator", number=33)
async def survives_forged_response(peer: ScriptedPeer) -> None:
    """A rejected response leaves the handshake open for the real one."""
    initiation = await peer.their_initiation()
    forged = peer.with_mac1(flip(peer.response(initiation).handshake, _RESPONSE_TAG))
    for data in (forged, flip(forged, _MAC1), peer.with_mac1(flip(forged, _RESPONSE_RECEIVER)), forged[:-1]):
        peer.send(data)
    await peer.pause()
    since = peer.now()
    session = await peer.respond(initiation)
    worked = await peer.works(session)
    await peer.session()
    if not worked:
        await was_fast_enough(peer, 3, initiation.at + _OPEN_S - since)
    peer.expect("a session from the real response after a forged one", worked, since=since, packet=session.handshake)


@asynccontextmanager
async def _replays_response(peer: ScriptedPeer, session: Session) -> AsyncIterator[None]:
    """Send the session's response again, and require that no counter is used again until the block ends."""
    await peer.pause(COPY_S)
    used, count = {message.counter for message in session.received}, len(session.received)
    peer.send(session.handshake)
    await peer.settle()
    yield
    repeated = [message for message in session.received[count:] if message.counter in used]
    peer.never("a counter that went back after a replayed response", repeated)


@row("§5.1, §5.4.5", role="initiator", number=34)
async def replayed_response(peer: ScriptedPeer) -> None:
    """A replayed response changes nothing, and above all resets no counter."""
    # A copy that the network makes comes before the responder has sent anything in the session.
    peer.silent = True
    session = await peer.new_session()
    peer.control("the program's packet", await peer.next_data() and session.received)
    async with _replays_response(peer, session):
        peer.silent = False
        await peer.confirm(session)
    ping = peer.ping(session)
    peer.control("an answer to a valid ping", await peer.ask(ping))
    async with _replays_response(peer, session):
        await is_dropped(peer, "replayed data after a replayed response", ping, session)


@row("§5.2", number=35)
async def preshared_key(peer: ScriptedPeer) -> None:
    """The handshake mixes in the preshared key, or zeros if there is none. It never falls back to another key."""
    if peer.role == "responder":
        await peer.any_session()
        for _ in range(3):  # none is confirmed, which could tempt an implementation to try another key
            ours, response = await peer.get_response()
            peer.control("a response to a valid initiation", response)
            wrong = [response] if response and not peer.accept(ours, response) else []
            peer.never("a response under another preshared key", wrong)
        return
    initiation = await peer.their_initiation()
    await makes_no_session(peer, initiation, _with_wrong_key(peer, initiation))


async def _holds_back(peer: ScriptedPeer, older: Session | None = None) -> None:
    sessions = [await peer.new_session() for _ in range(_LOST_RESPONSES if older else 2)]
    session, since = sessions[-1], peer.now()
    await peer.pause()
    peer.send(flip(session.seal(counter=0), -1))
    if older:
        peer.send(older.seal())
    await peer.pause()
    peer.make_send()
    await peer.next_message(lambda message: message.inner, since=since, within_s=1)
    if interval_s := peer.config.keepalive_s:  # a timer may choose its keys in another way than data does
        await peer.pause(interval_s * 1.125 + 1)
    unconfirmed = [message for each in sessions for message in each.received]
    peer.never("data in a session that the initiator has not confirmed", unconfirmed)
    peer.send(session.seal())  # a wrapper starts its program only now
    await peer.confirm(session)
    peer.control("the program's packet", any(m.inner for m in peer.since(since)[:-1]) or await peer.next_data())


@row("§5, §6.3", role="responder", number=36)
async def waits_for_confirmation(peer: ScriptedPeer) -> None:
    """The responder sends nothing in a new session until data has come in it.

    The lab initiates several times before it confirms, as it would if the responses were lost.
    """
    await _holds_back(peer, await quiet_session(peer))
    if peer.implementation.sends != "answers":
        await peer.restart()  # it then has no older session in which it could send
        await _holds_back(peer)


@row("protocol page, wireguard-go, Linux", level="S", role="initiator", number=37)
async def confirms_at_once(peer: ScriptedPeer) -> None:
    """The initiator confirms a session at once, with waiting data or a keepalive."""
    session, since = peer.response(await peer.their_initiation(restart=False)), peer.now()
    peer.send(session.handshake)
    first = await peer.until(lambda: next(iter(session.received), None))
    await peer.confirm(session)
    peer.expect_after("the first message of the session", first, since=since, least_s=0, most_s=1.5)
