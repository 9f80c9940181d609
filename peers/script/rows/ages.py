"""These rows test what the age of a session sets off: rekeys, and the end of its keys."""

from vpnlab.peers.script.peer import RETRY_S, ScriptedPeer
from vpnlab.peers.script.pinger import TRY_S
from vpnlab.peers.script.row import row
from vpnlab.peers.script.rows.timers import (
    KEEPALIVE_WAIT_S,
    LATEST_RETRY_S,
    MORE_DATA_S,
    is_initiation,
    needs_pause,
    retry_of,
)
from vpnlab.peers.script.steps import (
    gets_no_reply,
    home_session,
    is_dropped,
    quiet_session,
)
from vpnlab.peers.script.wire import OTHER_ADDRESS, Message, Session, flip

_EARLIEST_REKEY_S = 115
"""A timer for 120 s may count from the initiation, or in coarse ticks."""
_LATE_CONFIRMATION_S = 4.5
_RECEIVER, _TAG = 7, -1


async def _rekey(peer: ScriptedPeer, since: float) -> Message | None:
    """Return an initiation sent after `since`. One from up to `RETRY_S` earlier counts too, as no retry is due yet."""
    return await peer.next_message(is_initiation, since=since - RETRY_S)


def _needs_no_earlier_handshake(peer: ScriptedPeer, session: Session, began: float, since: float) -> None:
    """End the row if a handshake that the session's age did not cause was still being retried at `since`."""
    times = [each.at for each in peer.since(began) if is_initiation(each) and each.at < since]
    if times and times[-1] >= since - RETRY_S and times[0] < session.keypair.created_at + _EARLIEST_REKEY_S:
        peer.cannot_apply("it began a handshake before the session was old, and the retries hide a rekey")


async def _keepalive_when_old(peer: ScriptedPeer, session: Session) -> Message | None:
    """Make a keepalive fall due when the session is 122 s old, and return it."""
    await peer.idle_until(session, 112)
    since = peer.now() + 9
    peer.send(session.seal(peer.mute_packet()))
    return await peer.next_message(lambda each: each.is_keepalive, since=since, within_s=KEEPALIVE_WAIT_S)


async def _sends_when_old(peer: ScriptedPeer, *, awaits_retry: bool = False, idle: bool = False) -> Message | None:
    """Make the implementation send in a session of 122 s, and require and return its initiation."""
    session = await quiet_session(peer)
    began = peer.now()
    keepalive = await _keepalive_when_old(peer, session) if idle else None
    if keepalive is None:
        await peer.idle_until(session, 122)
    since = peer.now()
    peer.silent = True  # it must receive nothing, or a rekey on receiving would pass for one on sending
    data = keepalive or await peer.next_data()
    rekey = await _rekey(peer, since) if data else None
    retry = None
    if rekey and awaits_retry:
        peer.send(session.seal())  # a peer that only lost the initiation goes on in the old session
        retry = await retry_of(peer, rekey)
    peer.silent = False
    await peer.confirm(session)
    _needs_no_earlier_handshake(peer, session, began, since)
    if data is None and peer.implementation.sends == "answers":
        peer.cannot_apply("after a long pause, the echo behind it can send only when it has received")
    peer.control("the program's packet", data)
    assert data is not None
    what = "a keepalive" if keepalive else "data"
    peer.expect(f"an initiation after {what} was sent at 122 s", rekey, since=since, packet=data.data)
    if rekey and awaits_retry:
        peer.expect_after("the retry of the rekey", retry, since=rekey.at, least_s=0, most_s=LATEST_RETRY_S)
    return rekey


@row("§6.2", role="initiator", number=58)
async def rekeys_on_send(peer: ScriptedPeer) -> None:
    """The initiator rekeys when it sends in a session that is over 120 s old.

    It retries that initiation like any other, even if the peer is still heard in the old session.
    """
    await _sends_when_old(peer, awaits_retry=True)


@row("§6.2", role="initiator", number=58)
async def rekeys_again(peer: ScriptedPeer) -> None:
    """The initiator rekeys by age each time, also in a session that came from such a rekey.

    In that second session it sends only a keepalive, which is a transport message like any other.
    """
    if await _sends_when_old(peer):
        await peer.confirm(await peer.new_session(restart=False))
        await _sends_when_old(peer, idle=True)


@row("§6.2", role="initiator", number=58)
async def rekeys_on_receive(peer: ScriptedPeer) -> None:
    """The initiator rekeys when it receives in a session that is over 165 s old.

    The lab sends only a keepalive, which is a transport message like any other. The role belongs to the session, so
    the implementation is the responder in the session before, if it answers an initiation.
    """
    if (await peer.any_session()).keypair.is_initiator:
        await peer.confirm(await peer.new_session(restart=False))
    session = await quiet_session(peer)
    began = peer.now()
    await peer.idle_until(session, 167)
    since = peer.now()
    peer.send(data := session.seal())
    rekey = await _rekey(peer, since)
    if rekey:  # a rekey on sending would pass for one on receiving
        needs_pause(peer, began + _EARLIEST_REKEY_S)
    _needs_no_earlier_handshake(peer, session, began, since)
    peer.expect("an initiation after a keepalive was received at 167 s", rekey, since=since, packet=data)
    await peer.confirm(session)


@row("§2.1, §6.2", role="initiator", number=8)
async def rekeys_at_new_endpoint(peer: ScriptedPeer) -> None:
    """After authentic data has moved the endpoint, keepalives, initiations and their retries go there too."""
    session = await home_session(peer)
    moved = await peer.ask(peer.ping(session), OTHER_ADDRESS)
    peer.control("a move of the endpoint after authentic data", moved and moved.port == OTHER_ADDRESS)
    since = peer.now() + TRY_S
    await peer.idle_until(session, session.age_s + MORE_DATA_S, OTHER_ADDRESS)
    peer.send(session.seal(peer.mute_packet()), OTHER_ADDRESS)  # if no keepalive follows, `passive-keepalive` fails
    await peer.idle_until(session, 122, OTHER_ADDRESS)
    needs_pause(peer, since)
    strays = [each for each in peer.since(since) if each.is_keepalive and each.port != OTHER_ADDRESS]
    peer.never("a keepalive at the former endpoint", strays)
    await peer.ask(peer.ping(session), OTHER_ADDRESS)
    rekey = await peer.next_message(is_initiation, since=since)
    peer.control("an initiation after data was sent at 122 s", rekey)
    assert rekey is not None
    peer.never("an initiation at the former endpoint", [rekey] if rekey.port != OTHER_ADDRESS else [])
    peer.send(session.seal())
    if retry := await retry_of(peer, rekey):  # if none comes, `rekeys-on-send` fails
        peer.never("a retry at the former endpoint", [retry] if retry.port == OTHER_ADDRESS else [])


async def _confirm_late(peer: ScriptedPeer) -> None:
    """Make a responder's first session, and confirm it late. Its age must still count from the handshake."""
    if peer.role == "responder" and peer.current is None:
        session = await peer.new_session()
        await peer.pause(_LATE_CONFIRMATION_S)
        await peer.confirm(session)


@row("§6.2", level="S", role="responder", number=59)
async def responder_does_not_rekey(peer: ScriptedPeer) -> None:
    """The responder does not rekey because of a session's age."""
    await _confirm_late(peer)  # `keys-expire` goes on in this session
    session = await quiet_session(peer)
    since = peer.now()
    for age_s in (125, 168):
        await peer.idle_until(session, age_s)
        await peer.confirm(session)
    await peer.idle_until(session, 170)
    peer.never("an initiation from the responder", [message for message in peer.since(since) if is_initiation(message)])


@row("§6.2", number=60)
async def keys_expire(peer: ScriptedPeer) -> None:
    """Keys that are over 180 s old neither send nor receive, and a packet that needs them starts a handshake.

    Their age counts from the handshake, and not from its confirmation.
    """
    await _confirm_late(peer)
    session = await peer.session()
    await peer.idle_until(session, 171)
    await peer.confirm(session)
    await peer.idle_until(session, 172.2)
    peer.send(session.seal(peer.mute_packet()))  # a keepalive for this falls due when the keys have expired
    await peer.pause(max(0, 182 - session.age_s))
    count, ping = len(session.received), peer.ping(session)
    await peer.pause(1)
    peer.send(ping.data)
    since = peer.now()
    for _ in range(3):  # The witness notices if each sets off an initiation.
        peer.make_send()
        await peer.pause(1 / 3)
    peer.never("data under keys that are over 180 s old", session.received[count:])
    if peer.implementation.sends != "answers":  # an echo may be unable to send after a long pause
        peer.expect("an initiation for a packet after the keys had expired", await _rekey(peer, since), since=since)
    # Without an echo, an answer to the ping would wait for the next session.
    await peer.confirm(following := await peer.new_session("responder"))
    peer.never("the delivery of data under keys that are over 180 s old", peer.deliveries(ping), packet=ping.data)
    await is_dropped(peer, "data in a previous session that is over 180 s old", peer.ping(session), following)


@row("§6.2, §6.3", number=60)
async def previous_keys_expire(peer: ScriptedPeer) -> None:
    """A rekey does not prolong the life of the keys that it replaces."""
    previous = peer.current or await peer.any_session()
    if previous.age_s < _EARLIEST_REKEY_S:  # otherwise a rekey may be open, and a keepalive could call it off
        await peer.idle_until(previous, 100)
    await peer.confirm(current := await peer.new_session(restart=False))
    peer.control("an answer to a ping in the previous session", await peer.ask(peer.ping(previous)))
    await peer.idle_until(current, current.age_s + 183 - previous.age_s)
    await peer.confirm(current)
    await is_dropped(peer, "data under replaced keys that are over 180 s old", peer.ping(previous), current)


@row("§5.1, §6.2", role="initiator", number=17)
async def silent_with_old_keys(peer: ScriptedPeer) -> None:
    """Forged data starts no handshake when the keys are due for a rekey or have expired, either."""
    session, began = await quiet_session(peer), peer.now()
    await peer.idle_until(session, 0)
    for age_s in (167.5, 183):
        await peer.pause(max(0, age_s - session.age_s))
        since = peer.now()
        if peer.since(began + 2 * KEEPALIVE_WAIT_S):
            peer.cannot_apply("it sends in an idle tunnel, so a handshake could have another cause")
        for position in (_TAG, _RECEIVER):
            peer.send(flip(session.seal(peer.mute_packet()), position))
        await peer.pause(1.5)
        needs_pause(peer, since)
        if answers := peer.since(since):
            peer.never(f"an answer to forged data at {age_s:.0f} s", answers)
            return
    await peer.confirm(await peer.new_session("responder"))


@row("§6.2", role="responder", number=60)
async def unconfirmed_keys_expire(peer: ScriptedPeer) -> None:
    """Keys that were never confirmed do not receive after 180 s either."""
    await quiet_session(peer)
    session, since = await peer.new_session(), peer.now()
    await peer.pause(183)
    needs_pause(peer, since)
    await peer.ask(ping := peer.ping(session))
    await peer.confirm(await peer.new_session())
    peer.never("the delivery of data under unconfirmed keys of over 180 s", peer.deliveries(ping), packet=ping.data)


@row("§2.1, wireguard-go, Linux", role="responder", number=64)
async def keepalive_outlasts_keys(peer: ScriptedPeer) -> None:
    """A persistent keepalive that falls due after the keys have expired starts a handshake.

    It tries again if that gets no response. Otherwise an idle device behind a NAT stays out of reach after an outage.
    """
    interval_s = peer.config.keepalive_s or peer.cannot_apply("the config has no PersistentKeepalive")
    session, began = await quiet_session(peer), peer.now()
    await peer.idle_until(session, 180)
    since = peer.now()
    # The window reaches back, in case it is already retrying a handshake that it began earlier.
    within_s = interval_s * 1.125 + RETRY_S
    initiation = await peer.next_message(is_initiation, since=since - RETRY_S, within_s=within_s)
    again = initiation and await peer.next_message(is_initiation, since=initiation.at + TRY_S, within_s=within_s)
    needs_pause(peer, began)
    peer.expect("an initiation for the persistent keepalive after the keys had expired", initiation, since=since)
    if initiation:
        peer.expect("another initiation for the persistent keepalive", again, since=initiation.at)


@row("§5.1", role="responder", number=26)
async def timestamp_outlasts_keys(peer: ScriptedPeer) -> None:
    """A replayed initiation gets no reply after the keys that it made have expired, either."""
    await quiet_session(peer)
    initiation, response = await peer.get_response()
    session = peer.accept(initiation, response) if response else None
    peer.control("a valid response", session)
    assert session is not None
    await peer.confirm(session)
    await peer.idle_until(session, 2 * MORE_DATA_S)
    since = peer.now()
    await peer.pause(max(0, 183 - session.age_s))
    # A client whose health check goes unanswered may restart its tunnel, and so forget every timestamp.
    needs_pause(peer, since)
    peer.make_send()  # Some implementations notice the expiry only when they need the keys
    await peer.settle()
    await gets_no_reply(peer, "the replayed initiation of an expired session", initiation)
