"""These rows test roaming, framing and silence."""

from collections.abc import Callable

from vpnlab.peers.script.peer import RETRY_S, ScriptedPeer
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import (
    BEYOND_ANY_WINDOW,
    answers_in_a_row,
    came_home,
    can_roam,
    finish_handshake,
    forged_response,
    gets_no_reply,
    handshake_message,
    home_session,
    is_dropped,
    makes_no_session,
    quiet_session,
    spoiled_response,
    stays_home,
)
from vpnlab.peers.script.wire import AWAY, HOME, OTHER_ADDRESS, OTHER_PORT, Session, flip
from vpnlab.peers.wireguard.messages import (
    COOKIE_REPLY,
    COOKIE_REPLY_TYPE,
    INITIATION_TYPE,
    RESPONSE_TYPE,
    TRANSPORT,
    TRANSPORT_PREFIX,
    type_of,
)
from vpnlab.peers.wireguard.noise import KEY_BYTES, PrivateKey

_RATE_LIMIT_S, _RATE_LIMIT_SLACK_S = 5.05, 0.6
"""For this long after a handshake, an implementation holds back its next initiation. Jitter may add the slack."""
_TICK_S = 1.1
"""An implementation that runs its timers once a second acts within this time."""
_RECEIVER, _TAG, _MAC1 = 4, -1, -20
_SEALED_KEY, _SEALED_TIMESTAMP, _RESPONSE_TAG = 50, 110, 50


async def _expect_moved(peer: ScriptedPeer, port: int, what: str, data: bytes, since: float) -> None:
    message = await peer.next_data()
    peer.control("the program's packet", message)
    moved = message and message.port == port
    peer.expect(f"a move of the endpoint after {what} from {AWAY[port]}", moved, since=since, packet=data)


async def _roams_alone(other: ScriptedPeer, peer: ScriptedPeer, session: Session) -> None:
    """Require that data from `other` moves its endpoint, and not that of `peer`, whose session this is."""
    theirs = await other.any_session()
    ping, since = other.ping(theirs), other.now()
    await other.ask(ping, OTHER_PORT)
    await _expect_moved(other, OTHER_PORT, "the second peer's authentic data", ping.data, since)
    await peer.next_data()
    header = TRANSPORT_PREFIX + session.keypair.index.to_bytes(4, "little")
    strays = [message for message in other.since(since) if message.data.startswith(header)]
    peer.never("one peer's data at the new endpoint of another", strays, packet=ping.data)
    await other.confirm(theirs)


@row("§2.1", number=8)
async def roams_on_data(peer: ScriptedPeer) -> None:
    """Authentic, new data moves the endpoint.

    It moves only the endpoint of the peer that sent it.
    """
    session = await home_session(peer)
    if peer.other and peer.implementation.chooses_hosts:
        await _roams_alone(peer.other, peer, session)
    for port in AWAY:
        ping, since = peer.ping(session), peer.now()
        await peer.ask(ping, port)
        await _expect_moved(peer, port, "authentic data", ping.data, since)
        since = peer.now()
        for pause_s in (0.15, 0.5, 2):  # nothing tells when a slow implementation has dealt with a keepalive
            peer.send(keepalive := session.seal())
            await peer.pause(pause_s)
            message = await peer.next_data()
            peer.control("the program's packet", message)
            if moved := message and message.port == HOME:
                break
        peer.expect("a move of the endpoint after a keepalive", moved, since=since, packet=keepalive)
    if peer.role == "responder":
        previous, session = session, await peer.new_session()
        ping, since = peer.ping(session), peer.now()
        await peer.ask(ping, OTHER_PORT)
        await _expect_moved(peer, OTHER_PORT, "a session's first packet", ping.data, since)
        ping, since = peer.ping(previous), peer.now()
        if await peer.ask(ping, OTHER_ADDRESS):  # if not, the row `previous-session` fails
            await _expect_moved(peer, OTHER_ADDRESS, "data in the previous session", ping.data, since)
        await peer.confirm(session)


@row("§2.1", role="responder", number=9)
async def roams_on_initiation(peer: ScriptedPeer) -> None:
    """An authentic initiation moves the endpoint, or sets it if none was configured."""
    await answers_in_a_row(peer)
    for port in AWAY:
        await home_session(peer)
        since = peer.now()
        initiation, response = await peer.get_response(port)
        at_sender = response and response.port == port
        peer.expect("a response at the address that initiated", at_sender, since=since, packet=initiation.data)
        if session := response and peer.accept(initiation, response):
            # Some implementations send in the new session at once. Another row fails them for that, so accept it here.
            peer.current = session
            await _expect_moved(peer, port, "an initiation", initiation.data, since)


@row("§2.1", role="initiator", number=10)
async def roams_on_response(peer: ScriptedPeer) -> None:
    """An authentic response moves the endpoint."""
    for port in AWAY:
        await _responds_from(peer, port)


async def _responds_from(peer: ScriptedPeer, port: int) -> None:
    initiation = await peer.their_initiation()
    session, since = peer.response(initiation), peer.now()
    peer.send(session.handshake, port)
    await peer.until(lambda: session.received, 1) or await peer.next_data()
    moved = session.received and session.received[0].port == port
    if session.received:
        await peer.confirm(session)
    else:
        await finish_handshake(peer, initiation)
    peer.expect("data at the address that responded", moved, since=since, packet=session.handshake)


def _not_authentic(peer: ScriptedPeer, session: Session) -> dict[str, bytes]:
    random, keepalive = peer.random.randbytes, session.seal()
    index = TRANSPORT.unpack_from(keepalive)[1]
    return {
        "junk": b"\x09" + random(99),
        "an empty datagram": b"",
        "a datagram of one byte": b"\4",
        "a keepalive without its tag": keepalive[: TRANSPORT.size],
        "a keepalive with a bad tag": flip(keepalive, _TAG),
        "data with a bad tag": flip(peer.ping(session).data, _TAG),
        "data for an unknown index": flip(peer.ping(session).data, _RECEIVER + 3),
        "an initiation with a bad mac1": flip(peer.initiation().data, _MAC1),
        "an initiation with a bad tag": peer.with_mac1(flip(peer.initiation().data, _SEALED_KEY)),
        "an initiation with a forged timestamp": peer.with_mac1(flip(peer.initiation().data, _SEALED_TIMESTAMP)),
        "an initiation from an unknown key": peer.initiation(static=PrivateKey(random(KEY_BYTES))).data,
        "a response to no initiation": forged_response(peer, index),
        "a forged cookie reply": COOKIE_REPLY.pack(COOKIE_REPLY_TYPE, index, random(24), random(32)),
    }


@row("§2.1, §5.1", number=11)
async def stays_on_junk(peer: ScriptedPeer) -> None:
    """Junk, a bad tag or an unknown index does not move the endpoint."""
    session = await home_session(peer)
    for what, data in _not_authentic(peer, session).items():
        await stays_home(peer, what, data)
    await can_roam(peer, session)
    if peer.role == "initiator":
        await peer.confirm(session)
        forged = peer.with_mac1(flip(peer.response(await peer.their_initiation()).handshake, _RESPONSE_TAG))
        for port in AWAY:
            peer.send(forged, port)
        # If no retry comes, nothing is sent to a wrong endpoint either, and the row `retries` fails.
        if retry := await peer.until(lambda: next(iter(peer.unanswered), None), RETRY_S):
            came_home(peer, retry, after="a response with a bad tag", packet=forged)
            await finish_handshake(peer, retry)


@row("§3, §5.1", number=12)
async def stays_on_replay(peer: ScriptedPeer) -> None:
    """A replayed data or handshake message does not move the endpoint."""
    session = await home_session(peer)
    ping = peer.ping(session)
    peer.control("an answer to a valid ping", await peer.ask(ping))
    await stays_home(peer, "replayed data", ping.data)
    peer.send(keepalive := session.seal())
    await peer.confirm(session)
    await stays_home(peer, "a replayed keepalive", keepalive)
    await stays_home(peer, "a replayed handshake message", session.handshake)
    session.next_counter += BEYOND_ANY_WINDOW
    await peer.confirm(session)
    await stays_home(peer, "replayed data that the window has passed", ping.data)
    if peer.role == "responder":
        peer.send(keepalive := session.seal())
        await peer.confirm(session := await peer.new_session())
        await stays_home(peer, "a replayed message of the previous session", keepalive)
    await can_roam(peer, session)


@row("§5.4.7", number=13)
async def stays_on_cookie(peer: ScriptedPeer) -> None:
    """A cookie reply does not move the endpoint.

    §3 can be read the other way, but neither wireguard-go nor the kernel moves it.
    """
    following = None
    for port in AWAY:  # a cookie reply is valid only once, so each socket needs its own
        peer.change_cookie()
        if peer.role == "responder":
            await home_session(peer)
            initiation, message = await peer.get_response()
            peer.control("a valid response", message and peer.accept(initiation, message))
            assert message is not None
            await stays_home(peer, "a cookie reply", peer.cookie_reply(message), [port])
            following = await handshake_message(peer)
        else:
            message = following or await handshake_message(peer)
            peer.send(reply := peer.cookie_reply(message), port)
            following = await handshake_message(peer, after=message)
            came_home(peer, following, after="a cookie reply", packet=reply)
        peer.control("the cookie in the next handshake message", peer.has_our_cookie(following))


@row("§2.1", level="S", number=14)
async def one_port(peer: ScriptedPeer) -> None:
    """The implementation sends from the port on which it listens."""
    session = await peer.session()
    assert peer.address is not None
    port = peer.address[1]
    messages = [await handshake_message(peer)] if peer.role == "responder" else []
    messages.append(await peer.confirm(session))
    for message in messages:
        peer.expect_value("the source port", message.source[1], message, least=port, most=port)


@row("§5.4", number=15)
async def framing(peer: ScriptedPeer) -> None:
    """Each message has a type from 1 to 4, three zero bytes, and 148, 92, 64 or at least 32 bytes in all."""
    await peer.session()
    peer.never("a datagram that is no WireGuard message", [each for each in peer.received if each.type is None])


def _misframings(peer: ScriptedPeer) -> dict[str, Callable[[bytes], bytes]]:
    return {
        "a reserved byte set": lambda message: peer.with_mac1(flip(message, 2)),
        "an unknown type": lambda message: peer.with_mac1(bytes([message[0] + 4]) + message[1:]),
        "a byte after its MACs": lambda message: message + b"\0",
        "a byte before its MACs": lambda message: peer.with_mac1(message[:-32] + bytes(33)),
    }


@row("§5.4, wireguard-go, Linux", level="S", number=16)
async def drops_bad_framing(peer: ScriptedPeer) -> None:
    """Unknown types, reserved bytes that are not zero, and handshake messages of another size are dropped.

    wireguard-go and the kernel read the type as 32 bits, and want exact sizes.
    """
    if peer.role == "initiator":
        theirs = await peer.their_initiation()
        responses = {what: spoiled_response(peer, theirs, spoil) for what, spoil in _misframings(peer).items()}
        await makes_no_session(peer, theirs, responses)
    session = await peer.session()
    ping = peer.ping(session)
    await is_dropped(peer, "data with a reserved byte set", ping, session, flip(ping.data, 2))
    ping = peer.ping(session)
    await is_dropped(peer, "data with an unknown type", ping, session, flip(ping.data, 0))
    if peer.role == "responder":
        for what, spoil in _misframings(peer).items():
            ours = peer.initiation()
            await gets_no_reply(peer, f"an initiation with {what}", ours, spoil(ours.data))


def _all_junk(peer: ScriptedPeer, session: Session) -> list[bytes]:
    """Return what is not authentic, and also messages that trip a parser which trusts their type or their index."""
    junk = list(_not_authentic(peer, session).values())
    by_type = {type_of(data): data for data in junk}
    cut = [data[:size] for kind, data in by_type.items() if kind for size in (4, 31, 40)]
    return [*junk, *cut, flip(by_type[COOKIE_REPLY_TYPE], _RECEIVER + 3)]


async def _wait_out_rate_limit(peer: ScriptedPeer, session: Session) -> None:
    """Idle until the implementation may initiate again. Its latest handshake need not be that of the session."""
    latest = max(message.at for message in peer.received if message.is_handshake)
    await peer.idle_until(session, max(0, latest - session.keypair.created_at) + _RATE_LIMIT_S)


@row("§5.1", number=17)
async def silent_on_junk(peer: ScriptedPeer) -> None:
    """What is not authentic gets no answer and starts no handshake.

    A handshake message with a right mac1 may get a cookie reply, since each implementation decides what load is.
    """
    session = await quiet_session(peer)
    await _wait_out_rate_limit(peer, session)
    since = peer.now()
    junk = _all_junk(peer, session)
    for data in junk:  # this early copy leaves a coarse timer a whole tick
        peer.send(data)
    await peer.pause(_RATE_LIMIT_SLACK_S)
    if peer.unanswered:  # an earlier row or a stray retry may be the cause, so begin again without the early copy
        await peer.confirm(session := await peer.new_session())
        await _wait_out_rate_limit(peer, session)
        await peer.pause(_RATE_LIMIT_SLACK_S)
        since = peer.now()
        junk = _all_junk(peer, session)
    for data in junk:
        for port in (HOME, *AWAY):
            peer.send(data, port)
    await peer.pause(max(_TICK_S - _RATE_LIMIT_SLACK_S, since + _TICK_S - peer.now()))
    await peer.confirm(session)
    handshakes = [data for data in junk if type_of(data) in (INITIATION_TYPE, RESPONSE_TYPE)]
    answers = [message for message in peer.since(since) if not message.plaintext]
    unasked = [each for each in answers if not any(peer.with_cookie(data, each) for data in handshakes)]
    peer.never("an answer to a datagram that is not authentic", unasked)
