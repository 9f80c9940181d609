"""These rows test cookies, both those that an implementation gets and those that it gives."""

from vpnlab.peers.script.peer import ScriptedPeer
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import handshake_message
from vpnlab.peers.script.wire import AWAY, HOME, Initiation, Message, flip
from vpnlab.peers.wireguard.messages import COOKIE_REPLY_TYPE, RESPONSE_TYPE

_MAC1, _STATIC_TAG = -20, 80
_FLOOD_MESSAGES = 1500
_FLOODS = 6


async def _give_cookie(peer: ScriptedPeer, message: Message) -> Message:
    """Answer a handshake message with a cookie reply, and return the next handshake message."""
    peer.send(peer.cookie_reply(message))
    return await handshake_message(peer, after=message)


@row("§5.4.4, §5.4.7", number=49)
async def uses_cookie(peer: ScriptedPeer) -> None:
    """After a valid cookie reply, the next handshake message has a right mac2.

    The cookie replaces an earlier one, and is only for the peer that gave it. Forged replies around it change nothing.
    """
    message = await handshake_message(peer)
    peer.change_cookie()
    forged = peer.cookie_reply(message, bound_to=flip(message.data, _MAC1))
    for reply in (forged, peer.cookie_reply(message), forged):
        peer.send(reply)
    following = await handshake_message(peer, after=message)
    what = "the mac2 that follows from a valid cookie reply between two forged ones"
    peer.expect(what, peer.has_our_cookie(following), since=message.at, packet=following.data)
    if peer.other:  # The other peer's witness records it if the response to that peer has a mac2.
        peer.control("a response to the other peer", (await peer.other.get_response())[1])


@row("§5.4.7, §6.6", number=50)
async def no_early_retry(peer: ScriptedPeer) -> None:
    """A cookie reply sets off no early retry."""
    message = await handshake_message(peer)
    since = peer.now()
    peer.send(peer.cookie_reply(message))
    if peer.role == "responder":
        await peer.pause(1)
        await peer.get_response()  # Once this is answered, even a slow implementation has dealt with the reply.
        # A slow response to an earlier try of the lab's is no retry.
        handshakes = (each for each in peer.since(since) if each.is_handshake)
        retries = [each for each in handshakes if not each.replies_to or each is not each.replies_to.replies[0]]
        peer.never("a handshake message after a cookie reply", retries)
    following = await handshake_message(peer, after=message)
    if peer.role == "initiator":
        peer.expect_after("the retry", following, since=message.at, least_s=4.5, most_s=10)
    peer.control("the cookie in the next handshake message", peer.has_our_cookie(following))


@row("§5.4.7", number=51)
async def unbound_cookie(peer: ScriptedPeer) -> None:
    """A cookie reply that is not bound to the last mac1 is ignored."""
    message = await handshake_message(peer)
    peer.change_cookie()
    peer.send(reply := peer.cookie_reply(message, bound_to=flip(message.data, _MAC1)))
    following = await handshake_message(peer, after=message)
    used = peer.has_our_cookie(following) or (following.has_mac2 and not message.has_mac2)
    peer.never("a mac2 after a cookie reply for another message", [following] if used else [], packet=reply)
    stale = peer.cookie_reply(following, bound_to=message.data)
    has_stale_cookie = peer.change_cookie()
    for reply in (stale, peer.cookie_reply(following), stale):
        peer.send(reply)
    last = await handshake_message(peer, after=following)
    used = has_stale_cookie(last)
    peer.never("a mac2 after a cookie reply for an earlier message", [last] if used else [], packet=stale)
    peer.control("a mac2 after a valid cookie reply", peer.has_our_cookie(last))


@row("§5.4.4", level="S", number=52)
async def cookie_expires(peer: ScriptedPeer) -> None:
    """A cookie is dropped after 120 s.

    The kernel drops it after 115 s.
    """
    following = await _give_cookie(peer, await handshake_message(peer))
    peer.control("a mac2 after a valid cookie reply", peer.has_our_cookie(following))
    session = await (peer.respond(following) if peer.role == "initiator" else peer.new_session())
    await peer.confirm(session)
    if peer.role == "responder":  # using a cookie must not renew it
        await peer.idle_until(session, 60)
        await handshake_message(peer)
    await peer.idle_until(session, 123)
    late = await (peer.their_initiation(restart=False) if peer.role == "initiator" else handshake_message(peer))
    peer.never("a mac2 from a cookie that is over 120 s old", [late] if late.has_mac2 else [])


def _flood(peer: ScriptedPeer, port: int = HOME) -> None:
    """Cause load with a burst of initiations that pass the mac1 check, and fail only when they are decrypted."""
    costly = peer.with_mac1(flip(peer.initiation().data, _STATIC_TAG))
    for _ in range(_FLOOD_MESSAGES):
        peer.send(costly, port)


async def _get_cookie(peer: ScriptedPeer, port: int) -> bytes | None:
    """Flood until a valid initiation gets a cookie reply, and return its cookie if the reply verifies."""
    for _ in range(_FLOODS):
        peer.forget_cookie()
        _flood(peer, port)  # an implementation may count the load of each socket apart
        reply = await peer.initiate(peer.initiation(), port, within_s=1)
        if reply and reply.type == COOKIE_REPLY_TYPE:
            cookie = peer.take_cookie(reply)
            peer.never("a cookie reply that does not verify", [] if cookie else [reply])
            return cookie
    return peer.cannot_apply("it never asked for a cookie, which it need not do")


async def _send_wrong_mac2(peer: ScriptedPeer) -> Initiation:
    """Send an initiation with a wrong mac2, and one with no mac2 before and after it.

    Cookie replies to those two show that the implementation was under load at that moment.
    """
    for _ in range(_FLOODS):
        before, wrong, after = (peer.initiation() for _ in range(3))
        wrong.data = flip(wrong.data, -1)
        for data in (peer.with_mac1(before.data), wrong.data, peer.with_mac1(after.data)):
            peer.send(data)
        if is_loaded := await _get_cookie_replies(peer, before, after):
            break
        _flood(peer)
        await peer.pause()
    peer.control("cookie replies before and after a wrong mac2", is_loaded)
    return wrong


async def _get_cookie_replies(peer: ScriptedPeer, *initiations: Initiation) -> bool:
    await peer.until(lambda: all(each.replies for each in initiations), 1)
    return all(each.replies and each.replies[0].type == COOKIE_REPLY_TYPE for each in initiations)


@row("§5.3", role="responder", number=23)
async def bad_mac1_under_load(peer: ScriptedPeer) -> None:
    """Under load too, an initiation with a bad mac1 gets no reply."""
    await peer.session()
    await _get_cookie(peer, HOME)
    peer.forget_cookie()
    initiation = peer.initiation()
    peer.send(data := flip(initiation.data, _MAC1))
    peer.control("a cookie reply to a valid initiation", await _get_cookie(peer, HOME))
    peer.never("a reply to an initiation with a bad mac1", initiation.replies, packet=data)


@row("§5.3, §5.4.7", level="S", role="responder", number=53)
async def cookies_under_load(peer: ScriptedPeer) -> None:
    """Under load, an implementation may ask for a cookie tied to address and port. It then accepts only a right mac2.

    Load is 128 queued handshake messages for wireguard-go, and 512 for the kernel. The script sends bursts of 1,500.
    """
    await peer.session()
    others = {place: await _get_cookie(peer, port) for port, place in AWAY.items()}
    home = await _get_cookie(peer, HOME)
    for place, cookie in others.items():
        peer.never(f"the same cookie for {place}", [home] if home and home == cookie else [])
    wrong = await _send_wrong_mac2(peer)
    since, accepted = peer.now(), False
    for _ in range(_FLOODS):
        _flood(peer)
        reply = await peer.initiate(peer.initiation(), within_s=1)
        if accepted := reply is not None and reply.type == RESPONSE_TYPE:
            break
    peer.expect("a response to an initiation with a right mac2", accepted, since=since)
    responses = [reply for reply in wrong.replies if reply.type == RESPONSE_TYPE]
    peer.never("a response under load to an initiation with a wrong mac2", responses, packet=wrong.data)
