"""These rows test initiations, and the responses that an implementation sends.

Some scripts only bring about handshake messages. The witness records those, and the judge compares them.
"""

from collections.abc import Collection

from vpnlab.peers.script.peer import RETRY_S, SILENCE_S, ScriptedPeer
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import (
    BAD_MAC1S,
    answers_in_a_row,
    gets_no_reply,
    makes_no_session,
    several_handshake_messages,
)
from vpnlab.peers.script.wire import BadStaticTag, Initiation, LowOrderKey, Message, flip
from vpnlab.peers.wireguard.messages import MAC_BYTES, RESPONSE_TYPE, tai64n
from vpnlab.peers.wireguard.noise import KEY_BYTES, PrivateKey

_MAC1 = -20
_TIMESTAMP_TAG = 110
_FAR_PAST, _FAR_FUTURE = tai64n(10**11), tai64n(10**20)


@row("§5.4.2, §5.4.4", role="initiator", number=18)
async def valid_initiation(peer: ScriptedPeer) -> None:
    """An initiation's static key, timestamp and mac1 verify, and its mac2 is zero without a cookie."""
    await peer.their_initiation()


@row("§5.4.2, §6.4", role="initiator", number=19)
async def fresh_ephemeral(peer: ScriptedPeer) -> None:
    """Every initiation, also a retry, has a new ephemeral key."""
    await several_handshake_messages(peer)


@row("§5.4.2, §5.4.3", level="S", number=20)
async def random_index(peer: ScriptedPeer) -> None:
    """Sender indexes are random.

    The lab warns when three in a row lie within 65,536 of each other, in either byte order.
    """
    await several_handshake_messages(peer)


@row("§5.1", role="initiator", number=21)
async def rising_timestamps(peer: ScriptedPeer) -> None:
    """Timestamps rise strictly for each peer.

    They need not be the true time, but they must not rise so fast that they wrap within a day, as little-endian
    seconds do. wireguard-go and the kernel round them down to about 17 ms.
    """
    await several_handshake_messages(peer)


@row("§5.1", role="initiator", number=22)
async def timestamps_survive_restart(peer: ScriptedPeer) -> None:
    """Timestamps also rise across a restart of the implementation.

    Two that are less than a second apart may be equal, as with a clock of whole seconds.
    """
    await peer.their_retries(2)  # A clock that restarts at zero is then further on than after the restart.
    await peer.restart()
    await peer.their_initiation()


@row("§5.3", role="responder", number=23)
async def initiation_bad_mac1(peer: ScriptedPeer) -> None:
    """An initiation with a bad mac1 gets no reply."""
    await peer.session()
    for what, spoil in BAD_MAC1S.items():
        initiation = peer.initiation()
        await gets_no_reply(peer, f"an initiation with {what}", initiation, spoil(initiation.data))


@row("§5.1", role="responder", number=24)
async def unknown_key(peer: ScriptedPeer) -> None:
    """An initiation from an unknown static key gets no reply."""
    await peer.session()
    stranger = PrivateKey(peer.random.randbytes(KEY_BYTES))
    await gets_no_reply(peer, "an initiation from an unknown key", peer.initiation(static=stranger))


def _bad_initiations(peer: ScriptedPeer) -> dict[str, Initiation]:
    stranger = peer.initiation(static=PrivateKey(peer.random.randbytes(KEY_BYTES)))
    bad_mac1, bad_tag = peer.initiation(), peer.initiation()
    bad_mac1.data = flip(bad_mac1.data, _MAC1)
    bad_tag.data = peer.macs.add_macs(flip(bad_tag.data, _TIMESTAMP_TAG)[: -2 * MAC_BYTES], peer.now())
    return {"an unknown key": stranger, "a bad mac1": bad_mac1, "a bad tag": bad_tag}


async def _initiate_after(peer: ScriptedPeer, bad: Collection[Initiation], valid: Initiation) -> Message | None:
    """Send the bad initiations well before the valid one, and again with it, in case a server came up in between."""
    for initiation in bad:
        peer.send(initiation.data)
    await peer.settle()
    for initiation in (*bad, valid):
        peer.send(initiation.data)
    return await peer.until(lambda: next(iter(valid.replies), None))


@row("§5.1, §5.3, §5.4.2", role="responder", number=24)
async def bad_first_initiation(peer: ScriptedPeer) -> None:
    """Before its first handshake, too, the implementation responds to no unknown key, bad mac1 or bad tag."""
    await peer.session()
    await peer.restart()
    await peer.find_address()
    sent: list[tuple[str, Initiation]] = []
    session, until = None, peer.now() + SILENCE_S
    while session is None and peer.now() < until:
        # Only a first handshake shows that a server is up, and then it is too late. So bad ones precede each valid try.
        bad = _bad_initiations(peer)
        sent += bad.items()
        if reply := await _initiate_after(peer, bad.values(), valid := peer.initiation()):
            peer.take_cookie(reply)
            session = peer.accept(valid, reply)
    try:
        peer.control("a response to a valid initiation", session)
        assert session is not None
        peer.send(session.seal())  # a wrapper starts its program only now
        await peer.confirm(session)
    finally:
        for what, initiation in sent:
            responses = [reply for reply in initiation.replies if reply.type == RESPONSE_TYPE]
            peer.never(f"a response to a first initiation with {what}", responses, packet=initiation.data)


@row("§5.4.2", role="responder", number=25)
async def initiation_bad_tag(peer: ScriptedPeer) -> None:
    """An initiation with a bad tag on its static key or its timestamp gets no reply."""
    await peer.session()
    await gets_no_reply(peer, "an initiation with a bad tag on its static key", peer.initiation(kind=BadStaticTag))
    initiation = peer.initiation()
    spoiled = peer.with_mac1(flip(initiation.data, _TIMESTAMP_TAG))
    await gets_no_reply(peer, "an initiation with a bad tag on its timestamp", initiation, spoiled)


def _answered_before_its_own(peer: ScriptedPeer) -> Initiation | None:
    """Return the initiation that the implementation answered last, if it has initiated since."""
    handshakes = [message for message in peer.since_start() if message.is_handshake]
    responses = [message for message in handshakes if message.type == RESPONSE_TYPE]
    return responses[-1].replies_to if responses and responses[-1] is not handshakes[-1] else None


async def _remembers_after_initiating(peer: ScriptedPeer) -> None:
    if _answered_before_its_own(peer) is None:
        await peer.confirm(await peer.new_session("responder"))
        await peer.confirm(await peer.new_session(restart=False))
    initiation = _answered_before_its_own(peer)
    peer.control("a response, and then an initiation", initiation)
    assert initiation is not None
    await gets_no_reply(peer, "a replayed initiation from before its own handshake", initiation)


@row("§5.1", number=26)
async def old_timestamp(peer: ScriptedPeer) -> None:
    """An initiation whose timestamp is not above the greatest one seen from that peer gets no reply.

    The implementation must remember that timestamp even after it has begun a handshake itself. wireguard-go and the
    kernel refuse a second initiation within 20 ms, so the script leaves more time.
    """
    if peer.role == "initiator":
        await _remembers_after_initiating(peer)
        return
    await peer.session()
    initiation, response = await peer.get_response()
    session = peer.accept(initiation, response) if response else None
    peer.control("a valid response", session)
    assert session is not None
    await peer.confirm(session)
    await gets_no_reply(peer, "the replayed initiation of a confirmed session", initiation)
    initiation, response = await peer.get_response()
    peer.control("a response to a valid initiation", response)
    await gets_no_reply(peer, "a replayed initiation", initiation)
    older = peer.timestamp()  # this is just below the next one, so only its nanoseconds are lower
    peer.control("a response to a valid initiation", (await peer.get_response())[1])
    await gets_no_reply(peer, "a new initiation with an older timestamp", peer.initiation(timestamp=older))
    # Only a comparison of all twelve bytes, in their order, finds this one older.
    older = (int.from_bytes(older[:8]) - 255).to_bytes(8) + (10**9 - 1).to_bytes(4)
    await gets_no_reply(peer, "an initiation with fewer seconds and more nanoseconds", peer.initiation(timestamp=older))
    initiation, response = await peer.get_response()
    peer.control("a response to a valid initiation", response)
    await gets_no_reply(
        peer, "a new initiation with the same timestamp", peer.initiation(timestamp=initiation.timestamp)
    )
    initiation, response = await peer.get_response()
    peer.control("a response to a valid initiation", response)
    await peer.pause()
    peer.send(peer.initiation(timestamp=older).data)
    await gets_no_reply(peer, "a replayed initiation that follows an older one", initiation)


@row("§5.1", role="responder", number=27)
async def timestamp_memory(peer: ScriptedPeer) -> None:
    """The greatest timestamp is kept for each peer apart, and a rejected message does not raise it."""
    await answers_in_a_row(peer)
    if other := peer.other:
        await other.any_session()
        earlier = other.initiation()
        await peer.new_session()
        since = peer.now()
        response = await other.initiate(earlier)
        other.expect("a response to a timestamp below another peer's", response, since=since)
    peer.send(flip(peer.initiation(timestamp=_FAR_FUTURE).data, _MAC1))
    await peer.pause()
    peer.send(peer.with_mac1(flip(peer.initiation(timestamp=_FAR_FUTURE).data, _TIMESTAMP_TAG)))
    since = peer.now()
    _, response = await peer.get_response()
    peer.expect("a response after rejected initiations from the far future", response, since=since)


@row("wireguard-go, Linux", level="S", number=28)
async def low_order_key(peer: ScriptedPeer) -> None:
    """An ephemeral key of low order is refused.

    The whitepaper's formulas do not ask for this. Both implementations refuse a shared secret of zero, but
    wireguard-go does so for a response only since February 2023. Older releases, such as Debian 12's, get this warning.
    """
    if peer.role == "responder":
        await peer.session()
        await gets_no_reply(peer, "an initiation with a key of low order", peer.initiation(ephemeral=LowOrderKey()))
    else:
        initiation = await peer.their_initiation()
        response = peer.response(initiation, ephemeral=LowOrderKey())
        await makes_no_session(peer, initiation, {"a key of low order": response})


@row("§5.3, §6", number=29)
async def answers_initiation(peer: ScriptedPeer) -> None:
    """Either side may initiate: a valid initiation is answered, also during a session or a handshake.

    A wrong mac2, as from a cookie that has run out, gets a response too, or a cookie reply.
    """
    if peer.role == "responder":
        await peer.any_session()
    else:
        peer.control("an initiation", peer.unanswered or await peer.their_initiation())
    since = peer.now()
    _, response = await peer.get_response()
    peer.expect("a response to a valid initiation", response, since=since)
    if response:
        since = peer.now()
        for _ in range(2):
            initiation = peer.initiation()
            initiation.data = flip(initiation.data, -1)
            if reply := await peer.initiate(initiation):
                break
        peer.expect("a reply to a valid initiation with a wrong mac2", reply, since=since)


async def _responds_at(peer: ScriptedPeer, timestamp: bytes, within_s: float) -> Message | None:
    """Initiate with timestamps that rise from this one until a response comes, and return it."""
    until = peer.now() + within_s
    while peer.now() < until:
        timestamp = (int.from_bytes(timestamp) + 1).to_bytes(len(timestamp))
        if reply := await peer.initiate(peer.initiation(timestamp=timestamp)):
            if reply.type == RESPONSE_TYPE:
                return reply
            peer.take_cookie(reply)
    return None


@row("§5.1", role="responder", number=29)
async def past_timestamp(peer: ScriptedPeer) -> None:
    """A peer's first initiation is answered even if its timestamp lies far in the past.

    A device without a clock counts from 1970. The lab restarts the implementation to make it forget the peer's
    timestamps, so this row cannot apply to one that stores them.
    """
    forgotten = (int.from_bytes(peer.timestamp()[:8]) - 1).to_bytes(8) + bytes(4)
    await peer.confirm(await peer.new_session())
    await peer.restart()
    await peer.find_address()
    since = peer.now()
    response = await _responds_at(peer, _FAR_PAST, SILENCE_S)
    packet = peer.last_sent
    has_forgotten = response or await _responds_at(peer, forgotten, RETRY_S)
    session = await peer.new_session()
    peer.send(session.seal())  # a wrapper starts its program only now
    await peer.confirm(session)
    if not has_forgotten:
        peer.cannot_apply("it remembers timestamps across a restart")
    peer.expect("a response to a first initiation from 1970", response, since=since, packet=packet)


@row("§5.4.3", role="responder", number=30)
async def valid_response(peer: ScriptedPeer) -> None:
    """A response names the initiator's index, verifies, and has a new ephemeral key."""
    await peer.any_session()
    since = peer.now()
    for _ in range(3):
        await peer.get_response()
    responses = [message for message in peer.since(since) if message.type == RESPONSE_TYPE]
    wrong = [each for each in responses if not (each.replies_to and peer.accept(each.replies_to, each))]
    peer.never("a response that does not verify or names another index", wrong)
    peer.control("three responses", len(responses) >= 3)
