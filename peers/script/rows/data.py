"""These rows test transport messages: counters, padding, tags and sessions."""

from vpnlab.peers.script.echoes import ConnectionEcho
from vpnlab.peers.script.peer import ScriptedPeer
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import BEYOND_ANY_WINDOW, COPY_S, is_delivered, is_dropped
from vpnlab.peers.script.wire import Message, Session, flip
from vpnlab.peers.tunnel.host import DEFAULT_MTU
from vpnlab.peers.wireguard.messages import TRANSPORT_PREFIX

_WINDOW_EDGES = sorted(
    {31, 32, 33} | {2**bits - spare + off for bits in range(7, 15) for spare in (0, 32, 64) for off in (-1, 0, 1)}
)
"""The likely sizes of a replay window, give or take 1: powers of two, less the word that RFC 6479 keeps spare."""
_LARGEST_RING = 2**14
_BURST, _BURSTS_A_SECOND = 64, 22
_LAST_USE_S = 172
"""A session's keys may be used at least until this age."""
_AF41 = 34


@row("§5.4.5, §5.4.6", number=38)
async def counters(peer: ScriptedPeer) -> None:
    """Counters begin at 0 in each session, and none is used twice."""
    session = await peer.session()
    for _ in range(20):
        await peer.confirm(session)


async def _brings_burst(peer: ScriptedPeer, session: Session, packet: bytes) -> bool:
    """Make the implementation send a burst of messages, and return whether any came."""
    before = len(peer.received)
    peer.send(session.seal())
    for _ in range(_BURST):
        if peer.implementation.sends == "connections":
            peer.send(session.seal(packet))
        else:
            peer.make_send()
    if not await peer.until(lambda: len(peer.received) > before):
        return False
    await peer.until(lambda: len(peer.received) >= before + _BURST, 1 / _BURSTS_A_SECOND)
    return True


async def _counts_past(peer: ScriptedPeer, limit: int) -> None:
    session = await peer.any_session()
    if isinstance(peer.echo, ConnectionEcho):
        peer.cannot_apply("nothing behind the implementation answers each of many packets")
    packet, since, goal = peer.ping(session).packet, peer.now(), len(peer.received) + limit + 2 * _BURST
    while len(peer.received) < goal and session.age_s < _LAST_USE_S:
        next_at = peer.now() + 1 / _BURSTS_A_SECOND  # this pace leaves the CPU to the cases that measure times
        if not await _brings_burst(peer, session, packet):
            break
        await peer.pause(max(0, next_at - peer.now()))
    # Equal packets under one counter make equal messages, which the witness takes for copies. A copy comes at once.
    first: dict[int, int] = {}
    again = [each for n, each in enumerate(session.received) if n - first.setdefault(each.counter, n) > _BURST]
    peer.never("a counter that was used before", again)
    header = TRANSPORT_PREFIX + session.keypair.index.to_bytes(4, "little")
    unreadable = [each for each in peer.since(since) if each.data.startswith(header) and each.session is None]
    peer.never("a message that does not decrypt under its counter", unreadable)
    peer.control(f"{limit:,} messages in one session", len(session.received) > limit)


@row("§5.4.6", role="responder", number=38)
async def counters_past_13_bits(peer: ScriptedPeer) -> None:
    """The counter neither wraps nor begins again within 8,192 messages."""
    await _counts_past(peer, 2**13)


@row("§5.4.6", role="responder", number=38)
async def counters_past_16_bits(peer: ScriptedPeer) -> None:
    """The counter neither wraps nor begins again within 65,536 messages."""
    await _counts_past(peer, 2**16)


@row("§5.4.6", number=39)
async def counter_zero(peer: ScriptedPeer) -> None:
    """A message with the counter 0 is accepted."""
    earlier = peer.current or await peer.any_session()  # a ping could call off a rekey that the last row left open
    if peer.role == "initiator" and isinstance(peer.echo, ConnectionEcho):
        peer.cannot_apply("only an open connection shows a delivery, and opening one uses up the counter 0")
    peer.silent = True
    session = await peer.new_session()
    if peer.role == "initiator":  # after its restart, the implementation may set up its network only now
        peer.control("the program's packet", await peer.next_data())
    ping, since = peer.ping(session), peer.now()
    answer = await peer.ask(ping)
    peer.silent = False
    session.next_counter += earlier.next_counter  # the control must work even if the old replay window was kept
    await peer.confirm(session)
    peer.expect("an answer to a ping with the counter 0", answer, since=since, packet=ping.data)


def _is_whole(answer: Message | None) -> bool:
    return bool(answer and answer.inner and not answer.inner.is_fragment)


@row("§5.4.6", number=40)
async def padding(peer: ScriptedPeer) -> None:
    """Plaintext is padded with zeros to a multiple of 16 bytes."""
    session = await peer.session()
    for size_bytes in range(96, 80, -1):  # each is shorter than the last, so a buffer that is not cleared shows
        peer.control("an answer to a valid ping", await peer.ask(peer.ping(session, size_bytes=size_bytes)))
    # The witness skips large packets, as padding stops at the MTU. A larger unfragmented one proves the MTU is higher.
    larger = await peer.ask(peer.ping(session, size_bytes=1216), within_s=1) if peer.echo.has_sizes else None
    if larger and _is_whole(larger):
        answer = await peer.ask(peer.ping(session, size_bytes=1201))
        peer.control("an answer to a valid ping", answer)
        is_unpadded = answer and len(answer.plaintext) % 16 and len(answer.plaintext) != len(larger.plaintext)
        peer.never("a large packet without padding", [answer] if is_unpadded else [])


@row("§5.4.6", number=41)
async def padding_within_mtu(peer: ScriptedPeer) -> None:
    """Padding does not take a packet past the MTU.

    wireguard-go and the kernel stop at the interface's MTU, so a full packet need not be a multiple of 16. The
    config's MTU is not the usual 1420. An implementation that ignores that line is tried at 1420.
    """
    session, configured = await peer.session(), peer.implementation.config.mtu or DEFAULT_MTU
    if not peer.echo.has_sizes:
        peer.cannot_apply("nothing behind the implementation answers with a size of the script's choice")
    for mtu in (configured, DEFAULT_MTU):
        answers = [await peer.ask(peer.ping(session, size_bytes=size), within_s=1) for size in (mtu - 3, mtu, mtu + 1)]
        whole = [each for each in answers if each and _is_whole(each)]
        if whole != answers:
            break
    await peer.confirm(session)
    if whole != answers[:2]:
        peer.cannot_apply(f"the implementation's MTU is not {configured}")
    for answer in whole:
        peer.expect_value("the size of a padded packet", len(answer.plaintext), answer, least=mtu - 3, most=mtu)


@row("§3", number=42)
async def data_bad_tag(peer: ScriptedPeer) -> None:
    """Data with a bad tag is not delivered."""
    session = await peer.session()
    for position in (-1, -16):
        ping = peer.ping(session)
        await is_dropped(peer, "data with a bad tag", ping, session, flip(ping.data, position))


async def _is_used_up(peer: ScriptedPeer, what: str, session: Session, counter: int) -> None:
    """Require that a used counter is refused. The ping is a new one, because TCP would not answer an old one again."""
    await is_dropped(peer, f"data that repeats {what}", peer.ping(session, counter=counter), peer.current or session)


async def _is_used_up_at_edges(peer: ScriptedPeer, session: Session) -> None:
    used = session.next_counter - 1
    ping = peer.ping(session, counter=used)
    for distance in _WINDOW_EDGES:
        session.next_counter = used + distance
        peer.send(session.seal())
        peer.send(ping.data)
        await peer.pause(0.002)  # a burst of all these could overflow a socket
    await peer.confirm(session)
    peer.never("the delivery of a used counter at the edge of the window", peer.deliveries(ping), packet=ping.data)


@row("§5.4.6", number=43)
async def replayed_data(peer: ScriptedPeer) -> None:
    """A counter is delivered once, also after the window has passed it."""
    session = await peer.session()
    ping = peer.ping(session)
    peer.control("an answer to a valid ping", await peer.ask(ping))
    await peer.pause(COPY_S)
    before = len(ping.answers)
    peer.send(session.seal(ping.packet))
    peer.control("an answer to the same packet under a new counter", await peer.until(lambda: ping.answers[before:]))
    await peer.pause(COPY_S)
    await is_dropped(peer, "replayed data", ping, session)
    await _is_used_up(peer, "the newest counter", session, session.next_counter - 1)
    late = session.next_counter
    session.next_counter += 1
    await peer.confirm(session)
    if await peer.ask(peer.ping(session, counter=late)):  # if not, the row `late-data` fails
        await _is_used_up(peer, "the newest counter after a late message", session, session.next_counter - 1)
        await _is_used_up(peer, "the counter of a late message", session, late)
    await _is_used_up_at_edges(peer, session)
    for jump in (70, 1000, BEYOND_ANY_WINDOW):
        used = session.next_counter - 1
        session.next_counter += jump
        peer.send(session.seal())
        await _is_used_up(peer, f"a counter from before a jump of {jump:,}", session, used)
    peer.send(session.seal(counter=used))
    await _is_used_up(peer, "the newest counter after a refused one", session, session.next_counter - 1)
    if peer.role == "responder":
        following = await peer.new_session()
        await peer.confirm(following)
        await _is_used_up(peer, "the counter 0", following, 0)
        await _is_used_up(peer, "a counter of the previous session", session, session.next_counter - 1)


async def _arrives_late(peer: ScriptedPeer, distances: tuple[int, ...]) -> None:
    session = await peer.session()
    newest = session.next_counter = session.next_counter + max(distances) + 1
    peer.control("an answer to a ping that skips counters", await peer.ask(peer.ping(session)))
    for distance in distances:
        await is_delivered(peer, f"a ping that is {distance:,} behind", peer.ping(session, counter=newest - distance))


@row("§5.4.6", number=44)
async def late_data(peer: ScriptedPeer) -> None:
    """A late message is delivered if it is up to 31 counters behind.

    The whitepaper gives no size for the window. It cites RFC 2401, whose smallest window has 32 counters.
    """
    await _arrives_late(peer, (1, 31))
    # In a replay bitmap of any size, this late counter maps to the same bit as a counter that was used.
    session = await peer.session()
    late = session.next_counter - 1 + _LARGEST_RING
    for counter in range(session.next_counter, late, 1000):
        peer.send(session.seal(counter=counter))
    session.next_counter = late + 1
    await peer.confirm(session)
    await is_delivered(peer, "a late ping after the window has turned once", peer.ping(session, counter=late))
    if peer.role == "responder":
        session = await peer.new_session()
        session.next_counter = 1
        await peer.confirm(session)
        await is_delivered(peer, "a late ping with the counter 0", peer.ping(session, counter=0))


@row("protocol page, wireguard-go, Linux", level="S", number=44)
async def very_late_data(peer: ScriptedPeer) -> None:
    """A late message is delivered if it is up to 1,900 counters behind.

    The window of wireguard-go and the kernel has 8,128 counters.
    """
    await _arrives_late(peer, (1900,))


@row("§5.4.6", number=45)
async def window_after_tag(peer: ScriptedPeer) -> None:
    """The window moves only after the tag has verified."""
    session = await peer.session()
    for counter in (session.next_counter, session.next_counter + BEYOND_ANY_WINDOW):
        peer.send(flip(session.seal(counter=counter), -1))
        await peer.pause()
        await is_delivered(peer, "a ping after a forged counter", peer.ping(session))
    late = session.next_counter
    session.next_counter += 2
    await peer.confirm(session)
    if await peer.ask(peer.ping(session, counter=late)):  # if not, the row `late-data` fails
        peer.send(flip(session.seal(counter=late + 1), -1))
        await peer.pause()
        await is_delivered(peer, "a late ping after its counter was forged", peer.ping(session, counter=late + 1))


@row("§6.1, §6.2", number=46)
async def counter_limit(peer: ScriptedPeer) -> None:
    """Counters from 2^64 - 2^13 - 1 up are refused, and lower ones are accepted.

    The kernel's limit is 63 higher than that of wireguard-go, so the script stays above both.
    """
    session = await peer.session()
    for bits in (32, 59, 63):
        session.next_counter = max(session.next_counter, 2**bits)
        await is_delivered(peer, f"a ping with the counter 2^{bits}", peer.ping(session))
    for below in (2, 8000):
        ping = peer.ping(session, counter=2**64 - below)
        await is_dropped(peer, f"data with the counter 2^64 - {below}", ping, session)


@row("§6.3", number=47)
async def previous_session(peer: ScriptedPeer) -> None:
    """After a rekey the previous session still receives, though no counter twice, and the one before it does not."""
    oldest = await peer.any_session()
    await peer.confirm(previous := await peer.new_session("responder"))
    used = previous.next_counter - 1
    await peer.confirm(current := await peer.new_session(restart=False))
    await _is_used_up(peer, "a counter from before the rekey", previous, used)
    await is_delivered(peer, "a ping in the previous session", peer.ping(previous))
    await is_dropped(peer, "data in the session before the previous one", peer.ping(oldest), current)
    if peer.role == "responder":
        await peer.new_session()  # the lab initiates again, as it would if this response were lost
        await peer.confirm(await peer.new_session())
        await is_delivered(peer, "a ping in the previous session after a rekey with a retry", peer.ping(current))


@row("protocol page, wireguard-go, Linux", level="S", number=48)
async def outer_header(peer: ScriptedPeer) -> None:
    """Data has the outer DSCP 0, whatever the inner one is, and handshake messages have 0 or AF41.

    Only the kernel marks handshakes with AF41 and copies ECN to the outer header, so neither is required.
    """
    answer = await peer.confirm(await peer.session())
    for message in peer.received:
        if message.is_handshake and message.tos >> 2 != _AF41:
            peer.expect_value("the DSCP of a handshake message", message.tos >> 2, message, least=0, most=0)
    peer.expect_value("the outer DSCP of data", answer.tos >> 2, answer, least=0, most=0)
    if answer.inner is None or not answer.inner.tos >> 2:
        peer.cannot_apply("nothing behind the implementation answers with a DSCP")
