"""Many rows share these steps. Each sends one kind of message, records what follows, and runs its control."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from vpnlab.peers.script.peer import RETRY_S, ScriptedPeer
from vpnlab.peers.script.pinger import SETTLE_S, Ping
from vpnlab.peers.script.wire import AWAY, HOME, Initiation, Message, Session, flip
from vpnlab.peers.wireguard.messages import MAC_BYTES, RESPONSE, RESPONSE_TYPE
from vpnlab.peers.wireguard.noise import KEY_BYTES

BEYOND_ANY_WINDOW = 100_000
COPY_S = 0.02
"""If an implementation sends each message twice, the copy comes within this time."""
BAD_MAC1S: dict[str, Callable[[bytes], bytes]] = {
    "a bad first byte of mac1": lambda message: flip(message, -2 * MAC_BYTES),
    "a bad last byte of mac1": lambda message: flip(message, -MAC_BYTES - 1),
    "a mac1 of zeros": lambda message: message[: -2 * MAC_BYTES] + bytes(2 * MAC_BYTES),
}


async def is_delivered(peer: ScriptedPeer, what: str, ping: Ping) -> Message | None:
    """Require that a ping is answered."""
    since = peer.now()
    answer = await peer.ask(ping)
    peer.expect(f"an answer to {what}", answer, since=since, packet=ping.data)
    return answer


async def is_dropped(peer: ScriptedPeer, what: str, ping: Ping, session: Session, data: bytes | None = None) -> None:
    """Require that a ping is not delivered, or not again, when it is sent as `data`.

    A valid ping in `session` follows it. Once that is answered, even a slow implementation has dealt with the first.
    """
    before, data = len(peer.deliveries(ping)), data or ping.data
    peer.send(data)
    await peer.pause()
    worked = await peer.works(session)
    peer.never(f"the delivery of {what}", peer.deliveries(ping)[before:], packet=data)
    peer.control("an answer to a valid ping", worked)


async def gets_no_reply(peer: ScriptedPeer, what: str, initiation: Initiation, data: bytes | None = None) -> None:
    """Require that an initiation gets no reply, or no further one, when it is sent as `data`. A valid one follows."""
    before, data = len(initiation.replies), data or initiation.data
    await peer.pause()
    peer.send(data)
    _, response = await peer.get_response()
    replies = initiation.replies[before:]
    if replies and (again := peer.with_cookie(data, replies[0])):
        # Under load, a right mac1 gets a cookie reply before anything else is checked. A right mac2 gets past that.
        before, data = before + 1, again
        peer.send(data)
        _, response = await peer.get_response()
    peer.never(f"a reply to {what}", initiation.replies[before:], packet=data)
    peer.control("a response to a valid initiation", response)


async def answers_in_a_row(peer: ScriptedPeer) -> None:
    """Run the control for a row that requires a response: two valid initiations in a row must each make a session."""
    for _ in range(2):
        await peer.confirm(await peer.new_session("responder"))


@asynccontextmanager
async def bad_responses(peer: ScriptedPeer, responses: dict[str, Session]) -> AsyncIterator[None]:
    """Send each session's `handshake`, and require that none is accepted. The block must send a valid response."""
    pings = []
    for session in responses.values():
        peer.send(session.handshake)
        await peer.pause()
        pings.append(peer.ping(session))
        peer.send(pings[-1].data)
    await peer.pause()
    try:
        yield
    finally:  # Only now has a slow implementation dealt with the bad responses.
        for (what, session), ping in zip(responses.items(), pings, strict=True):
            seen = session.received or peer.deliveries(ping)
            peer.never(f"data in a session made by a response with {what}", seen, packet=session.handshake)


async def makes_no_session(peer: ScriptedPeer, initiation: Message, responses: dict[str, Session]) -> None:
    """Require that no session's `handshake` is accepted as the response to `initiation`. A valid response follows."""
    async with bad_responses(peer, responses):
        was_open = await finish_handshake(peer, initiation)
    # If a retry or an earlier bad response had ended the handshake, then nothing would have been accepted.
    peer.control("a session from a valid response to the same initiation", was_open)


def spoiled_response(peer: ScriptedPeer, initiation: Message, spoil: Callable[[bytes], bytes]) -> Session:
    """Build a response, change it with `spoil`, and return its session. The changed message is its `handshake`."""
    session = peer.response(initiation)
    session.handshake = spoil(session.handshake)
    return session


def forged_response(peer: ScriptedPeer, index: int) -> bytes:
    """Build a response for the implementation's `index` as an onlooker could: only its mac1 is right."""
    random = peer.random.randbytes
    return peer.with_mac1(RESPONSE.pack(RESPONSE_TYPE, 1, index, random(KEY_BYTES), random(16)) + bytes(2 * MAC_BYTES))


async def finish_handshake(peer: ScriptedPeer, initiation: Message) -> bool:
    """Require a session from a valid response, as a control. Return whether `initiation` was still open for it."""
    if not (was_open := await peer.works(await peer.respond(initiation))):
        if await peer.implementation.has_died():  # the restart for a new initiation would hide this
            peer.saw_end()
        await peer.confirm(await peer.new_session())
    peer.control("a session after a valid response", True)
    return bool(was_open)


async def was_fast_enough(peer: ScriptedPeer, messages: int, within_s: float) -> None:
    """Run the control for a row that got no result: the implementation must be able to handle `messages` in time.

    A small device handles one handshake message at a time, so this times one. Rows call it only when they would fail.
    """
    initiation = peer.initiation()
    since = peer.now() + SETTLE_S
    reply = await peer.initiate(initiation, within_s=RETRY_S)
    needs_s = messages * (reply.at - since) if reply else 0
    peer.control(f"a speed that is enough for {messages} handshake messages in {within_s:.1f} s", needs_s < within_s)


async def home_session(peer: ScriptedPeer) -> Session:
    """Return a `quiet_session` whose endpoint is the one in the config, even if an earlier row has moved it."""
    if (await peer.confirm(await peer.session())).port != HOME:
        await peer.confirm(await peer.new_session())
    session = await quiet_session(peer)
    peer.control("data at the endpoint that the config names", session.received[-1].port == HOME)
    return session


async def stays_home(peer: ScriptedPeer, what: str, data: bytes, ports: Iterable[int] = AWAY) -> None:
    """Require that the endpoint does not move when `data` comes from the other sockets."""
    # Some implementations go back to the configured endpoint when a handshake fails, which would hide a move.
    await peer.stay_heard()
    for port in ports:
        peer.send(data, port)
    await peer.settle()
    message = await peer.next_data()
    peer.control("the program's packet", message)
    assert message is not None
    if message.port != HOME and message.session:
        # A failure names the last copy of `data` in the capture, so that must be the one that moves the endpoint.
        await peer.works(message.session)
        peer.send(data, message.port)
        await peer.settle()
    came_home(peer, message, after=what, packet=data)


def came_home(peer: ScriptedPeer, message: Message, *, after: str, packet: bytes) -> None:
    """Require that a message came to the endpoint that the config names."""
    for port, place in AWAY.items():
        moved = [message] if message.port == port else []
        peer.never(f"a move of the endpoint to {place} after {after}", moved, packet=packet)


async def can_roam(peer: ScriptedPeer, session: Session) -> None:
    """Run the control for `stays_home`: authentic data from each of the other sockets must move the endpoint."""
    for port, place in AWAY.items():
        answer = await peer.ask(peer.ping(session), port)
        peer.control(f"a move of the endpoint to {place} after authentic data", answer and answer.port == port)


async def handshake_message(peer: ScriptedPeer, after: Message | None = None) -> Message:
    """Return a handshake message in the row's role. An initiator's message `after` another one is its retry."""
    message: Message | None
    if peer.role == "responder":
        _, message = await peer.get_response()
    elif after is None:
        message = await peer.their_initiation()
    else:
        message = await peer.until(lambda: next(iter(peer.unanswered), None), RETRY_S)
    peer.control("a handshake message", message and (peer.role == "initiator" or message.type == RESPONSE_TYPE))
    assert message is not None
    return message


async def several_handshake_messages(peer: ScriptedPeer) -> list[Message]:
    """Return three handshake messages in the row's role, for the witness to compare."""
    if peer.role == "initiator":
        messages = await peer.their_retries(3)
    else:
        messages = [await handshake_message(peer) for _ in range(3)]
    peer.control("three handshake messages", len(messages) == 3)
    return messages


async def answered_session(peer: ScriptedPeer) -> Session:
    """Return a session in which the implementation sent the last message, and has nothing more to send."""
    session = await peer.session()
    if peer.implementation.sends == "connections":
        await peer.pause(1.2)  # a SYN from before the session is sent again after a second, and is then reset
        await peer.confirm(session)
    return session


async def quiet_session(peer: ScriptedPeer) -> Session:
    """Return a session in which nothing waits for an answer on either side."""
    session = await answered_session(peer)
    peer.send(session.seal())
    await peer.pause()
    return session
