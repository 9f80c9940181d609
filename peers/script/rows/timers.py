"""These rows test timers.

Lower bounds are half a second below the whitepaper's values. Upper bounds leave room for jitter, and for the kernel's
timer wheel, which rounds a timeout up by as much as an eighth.
"""

from itertools import pairwise

from vpnlab.peers.script.peer import RETRY_S, SILENCE_S, ScriptedPeer
from vpnlab.peers.script.pinger import SETTLE_S, TRY_S
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import (
    answered_session,
    forged_response,
    quiet_session,
    several_handshake_messages,
)
from vpnlab.peers.script.wire import Message, flip
from vpnlab.peers.wireguard.messages import INITIATION, INITIATION_TYPE

_LAST_RETRY_S = 125
"""The kernel's 20 tries can take 6 s each."""
_EARLIEST_LAST_RETRY_S = 75
LATEST_RETRY_S = 6.5
MORE_DATA_S = 5
KEEPALIVE_WAIT_S, _TWO_KEEPALIVES_S = 14, 24
_SILENCE_S = {"least_s": 14.5, "most_s": 17.5}


def is_initiation(message: Message) -> bool:
    return message.type == INITIATION_TYPE


def needs_pause(peer: ScriptedPeer, since: float) -> None:
    """End the row if data came although the lab's program is paused, as it does from a client with a health check."""
    if any(message.inner for message in peer.since(since)):
        peer.cannot_apply("the implementation sends data of its own, so its tunnel is never idle")


async def retry_of(peer: ScriptedPeer, initiation: Message) -> Message | None:
    return await peer.next_message(is_initiation, since=initiation.at + TRY_S, within_s=RETRY_S)


@row("§6.1", role="initiator", number=54)
async def initiation_spacing(peer: ScriptedPeer) -> None:
    """Initiations to one peer are at least 5 s apart."""
    for earlier, later in pairwise(await several_handshake_messages(peer)):
        peer.expect_after("the next initiation", later, since=earlier.at, least_s=4.5, most_s=2 * RETRY_S)


@row("§6.1, §6.4", role="initiator", number=55)
async def retries(peer: ScriptedPeer) -> None:
    """An unanswered initiation is retried after 5 s and some jitter.

    A forged response is no answer. The jitter of wireguard-go and the kernel is up to a third of a second.
    """
    await peer.their_retries(2)
    if forged_after := peer.unanswered[1] if len(peer.unanswered) == 2 else None:
        peer.send(forged_response(peer, INITIATION.unpack_from(forged_after.data)[1]))
        await peer.until(lambda: peer.unanswered[2:], RETRY_S)
    messages = peer.unanswered[:3]
    if len(messages) < 3 and peer.current is None and await peer.implementation.has_died():
        peer.cannot_apply("it exits when its first handshake gets no response")
    for earlier, later in zip(messages[:2], [*messages[1:], None], strict=False):
        what = "the retry after a forged response" if earlier is forged_after else "the retry"
        peer.expect_after(what, later, since=earlier.at, least_s=0, most_s=LATEST_RETRY_S)


@row("§6.4", level="S", role="initiator", number=56)
async def gives_up(peer: ScriptedPeer) -> None:
    """Retries keep their pace for about 90 s and then end, until there is new data.

    wireguard-go and the kernel count 20 tries and not seconds, so the lab allows 75 to 125 s.
    """
    await quiet_session(peer)
    first = await peer.their_initiation(restart=False)
    peer.silent = True
    await peer.pause(_LAST_RETRY_S + 2 * RETRY_S)
    sent = peer.since(first.at)
    needs_pause(peer, first.at)
    tries = [message for message in sent if is_initiation(message)]
    peer.control("a retry", tries[1:])
    peer.expect_after("the last retry", tries[-1], since=first.at, least_s=_EARLIEST_LAST_RETRY_S, most_s=_LAST_RETRY_S)
    for earlier, later in pairwise(tries):
        peer.expect_after("a retry", later, since=earlier.at, least_s=0, most_s=LATEST_RETRY_S)
    if not await peer.implementation.has_died():
        since = peer.now()
        peer.make_send()
        again = await peer.next_message(is_initiation, since=since, within_s=SILENCE_S)
        peer.expect("an initiation for new data after the last retry", again, since=since)
        if again:
            retry = await retry_of(peer, again)
            peer.expect_after("the retry for new data", retry, since=again.at, least_s=0, most_s=LATEST_RETRY_S)


@row("§6.4", level="S", role="initiator", number=57)
async def keeps_first_packet(peer: ScriptedPeer) -> None:
    """A packet that waits for a handshake is kept, and is sent afterwards.

    The kernel keeps 128 packets.
    """
    if peer.implementation.sends == "answers":
        peer.cannot_apply("the program cannot send before there is a session")
    initiation = await peer.their_initiation()
    if not peer.implementation.can_send:
        peer.cannot_apply("the program starts only once there is a session")
    payloads = [peer.make_send() for _ in range(3)]  # The witness notices if each sets off an initiation.
    await peer.pause()
    if any(x in message.plaintext for x in payloads for message in peer.since(initiation.at)):
        peer.cannot_apply("it sent the packet at once, in a session that nobody had confirmed")
    session, since = peer.response(initiation), peer.now()
    peer.send(session.handshake)
    if peer.implementation.sends == "datagrams":
        kept = await peer.next_message(lambda message: any(x in message.plaintext for x in payloads), since=since)
    else:  # TCP would send its SYN again after a second
        kept = await peer.next_message(lambda message: message.inner, since=since, within_s=0.7)
    await peer.confirm(session)  # without a session, the packet may still be waiting
    peer.expect("the packet that waited", kept, since=since, packet=session.handshake)


async def _expect_keepalive(peer: ScriptedPeer, since: float) -> None:
    message = await peer.next_message(
        lambda each: each.is_keepalive or each.inner, since=since, within_s=KEEPALIVE_WAIT_S
    )
    needs_pause(peer, since)
    if message is None and any(each.is_handshake and each.at < since + 9.5 for each in peer.since(since)):
        # Any message stands in for the keepalive. wireguard-go on a busy machine may repeat an answered initiation.
        peer.control("a wait for the keepalive without a handshake", False)
    least_s = 0 if peer.config.keepalive_s else 9.5  # a persistent keepalive may keep a pace of its own
    peer.expect_after("the keepalive", message, since=since, least_s=least_s, most_s=12)


@row("§6.5", number=61)
async def passive_keepalive(peer: ScriptedPeer) -> None:
    """Data that gets no reply is followed by an empty message after 10 s.

    wireguard-go and the kernel count from the first unanswered data. Neither a keepalive from the peer nor a longer
    PersistentKeepalive puts it off.
    """
    session = await quiet_session(peer)
    await peer.confirm(session)  # the data follows at once, which catches a timer that counts in coarse ticks
    since = peer.now()
    peer.send(session.seal(peer.mute_packet()))
    if peer.role == "initiator":  # more data must not put the keepalive off, but it would hide a coarse timer
        await peer.pause(MORE_DATA_S)
        peer.send(session.seal(peer.mute_packet()))
        peer.send(session.seal())
    await _expect_keepalive(peer, since)


@row("§6.5", level="S", number=62)
async def idle_is_silent(peer: ScriptedPeer) -> None:
    """An idle tunnel is silent: a keepalive is not answered, and needs no answer.

    The whitepaper's wording covers any data message, but wireguard-go and the kernel exempt empty ones.
    """
    session = await quiet_session(peer)
    since = peer.now()
    await peer.idle_until(session, session.age_s + 19)
    needs_pause(peer, since)
    peer.never("a message in an idle tunnel", peer.since(since))
    await peer.confirm(session)


@row("§6.5", level="S", number=62)
async def silent_after_keepalive(peer: ScriptedPeer) -> None:
    """The implementation's own keepalive needs no answer, and the tunnel is silent after it.

    wireguard-go and the kernel send a second one if data came while they waited to send the first.
    """
    session, since = await quiet_session(peer), peer.now()
    peer.send(session.seal(peer.mute_packet()))
    keepalive = await peer.next_message(lambda each: each.is_keepalive, since=since, within_s=KEEPALIVE_WAIT_S)
    await peer.pause(_TWO_KEEPALIVES_S)
    needs_pause(peer, since)
    peer.control("a keepalive for data that got no reply", keepalive)
    assert keepalive is not None
    peer.never("a handshake after its own keepalive", [each for each in peer.since(keepalive.at) if each.is_handshake])
    peer.never("a message long after its own keepalive", peer.since(keepalive.at + KEEPALIVE_WAIT_S))
    await peer.confirm(session)


@row("§6.5", number=63)
async def handshake_after_silence(peer: ScriptedPeer) -> None:
    """Data that is sent with nothing heard for 15 s starts a handshake, and not sooner.

    A forged or replayed message does not count as heard, and its own persistent keepalives do not end the wait.
    wireguard-go and the kernel add jitter, and count from the first unanswered data.
    """
    answer = await peer.confirm(session := await quiet_session(peer))
    peer.silent, replay = True, peer.last_sent
    await peer.pause(MORE_DATA_S)
    for data in (replay, session.handshake, flip(session.seal(), -1)):
        peer.send(data)
    if peer.role == "initiator":  # more data must not put the handshake off, but it would hide a coarse timer
        peer.make_send()
    initiation = await peer.next_message(is_initiation, since=answer.at, within_s=SILENCE_S)
    peer.expect_after("the initiation", initiation, since=answer.at, **_SILENCE_S)


@row("§6.5", number=63)
async def timers_after_pause(peer: ScriptedPeer) -> None:
    """After a pause, the 10 s until a keepalive and the 15 s until a handshake count from the data that ends it.

    Forged data during the pause starts neither timer. Data that follows the keepalive gets another.
    """
    # The lab sends no keepalive before this pause, since the whitepaper's wording lets one start the 10 s.
    session = await answered_session(peer)
    since = peer.now() + SETTLE_S
    peer.send(flip(session.seal(peer.mute_packet()), -1))
    await peer.pause(SETTLE_S + MORE_DATA_S)
    needs_pause(peer, since)
    for _ in range(2):  # data that flows only one way needs a keepalive each time
        since = peer.now()
        peer.send(session.seal(peer.mute_packet()))
        await _expect_keepalive(peer, since)
        await peer.pause()
    session = await quiet_session(peer)
    since = peer.now()
    await peer.idle_until(session, session.age_s + MORE_DATA_S)
    needs_pause(peer, since)
    peer.silent, asked = True, peer.now()
    data = await peer.next_data()
    peer.control("the program's packet", data)
    assert data is not None
    initiation = await peer.next_message(is_initiation, since=data.at, within_s=SILENCE_S)
    # If the program had to send again, its first packet may have started the timer.
    least_s = round(_SILENCE_S["least_s"] - (data.at - asked), 1)
    peer.expect_after("the initiation", initiation, since=data.at, least_s=least_s, most_s=_SILENCE_S["most_s"])


@row("§2.1, wireguard-go, Linux", number=64)
async def persistent_keepalive(peer: ScriptedPeer) -> None:
    """A configured persistent keepalive is sent at its interval.

    In wireguard-go and the kernel, any authentic message in either direction restarts the interval. A client with an
    interface must begin a handshake for it after its start, although no program has sent anything.
    """
    interval_s = peer.config.keepalive_s or peer.cannot_apply("the config has no PersistentKeepalive")
    most_s, implementation = interval_s * 1.125 + 1, peer.implementation
    # A server has no endpoint yet, and a proxy may bring its tunnel up only for the first request.
    if peer.role == "initiator" and implementation.sends == "datagrams" and not implementation.listens_at:
        await peer.restart()
        since = peer.now()
        initiation = await peer.until(lambda: peer.unanswered, most_s + RETRY_S)
        peer.expect("an initiation for the persistent keepalive before any traffic", initiation, since=since)
    await quiet_session(peer)
    since, least_s = peer.now(), 0.0
    for _ in range(3):
        message = await peer.next_message(lambda each: each.is_keepalive, since=since + 1e-6, within_s=most_s + 2)
        needs_pause(peer, since)
        peer.expect_after("the next keepalive", message, since=since, least_s=least_s, most_s=most_s)
        if message is None:
            return
        since, least_s = message.at, interval_s - 0.5


@row("§2.1, wireguard-go, Linux", role="responder", number=64)
async def keepalive_outlasts_retries(peer: ScriptedPeer) -> None:
    """A persistent keepalive goes on after the retries of a handshake have ended.

    An initiation may stand in for it.
    """
    interval_s = peer.config.keepalive_s or peer.cannot_apply("the config has no PersistentKeepalive")
    await quiet_session(peer)
    first = await peer.their_initiation(restart=False)
    peer.silent = True
    await peer.pause(_LAST_RETRY_S + RETRY_S)
    since, within_s = peer.now(), interval_s * 1.125 + RETRY_S
    message = await peer.next_message(
        lambda each: each.is_keepalive or is_initiation(each), since=since, within_s=within_s
    )
    needs_pause(peer, first.at)
    if await peer.implementation.has_died():
        peer.cannot_apply("it exits when its peer stays silent")
    peer.expect("a keepalive or an initiation after the last retry", message, since=since)
