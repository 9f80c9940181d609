"""The fixes for a firewall, before and after they are applied. The real tools load it, but no world is built."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from support import need
from support.firewall import in_fresh_namespace
from support.fixes import apply
from support.live import SETUPS, jobs
from support.tape import Tape

from vpnlab.audit.advice.advise import Evidence, advise
from vpnlab.audit.advice.causes import find_causes
from vpnlab.audit.advice.moments import Moment
from vpnlab.audit.advice.trials import Trials
from vpnlab.faults.device.rules import COMMANDS, IPTABLES, NFT_TEXT, LoadedRules
from vpnlab.firewall.analysis import analyse
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.jobs.machine import MachineOptions
from vpnlab.jobs.setup import make_setup
from vpnlab.peers.config import parse_config
from vpnlab.recording.events import Rules
from vpnlab.recording.firewall_events import FirewallTried, Known
from vpnlab.recording.reader import Recording
from vpnlab.reports.answers import Fix
from vpnlab.worlds.kernel.device.kernel_state import read_kernel_state

PATHS = "local", "rerouted", "forwarded"
ENDPOINT = "ip daddr 198.51.100.7 udp dport 51820 accept"
NO_FORWARDING = "chain forward { type filter hook forward priority 0; policy drop; }"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    need("nft", "nftables")
    need("iptables", "iptables")
    monkeypatch.chdir(shutil.copytree(SETUPS / "advice", tmp_path / "setups"))


def nft(*rules, forward=NO_FORWARDING):
    body = "\n    ".join(rules)
    head = "type filter hook output priority 0; policy drop;"
    Path("own.nft").write_text(f"table inet ks {{\n  {forward}\n  chain out {{ {head}\n    {body}\n  }}\n}}\n")
    return MachineOptions(firewall=("own.nft",))


def with_lines(*lines, instead_of="DNS = 10.64.0.1"):
    config = Path("wg0.conf")
    config.write_text(config.read_text().replace(instead_of, "\n".join(lines)))


def load(job):
    """Run in a fresh namespace: load the firewall, run the hooks of a start, and list the rules."""
    for file in job.machine.firewalls:
        command = ["nft", "-f", "-"] if file.format == "nft" else [f"{file.format}-nft-restore"]
        subprocess.run(command, input=file.loadable, text=True, check=True)
    for hook in parse_config(job.config_text, "config").hooks["PostUp"]:
        subprocess.run(["bash", "-ec", hook.replace("%i", "wg0")], check=True)
    sources = NFT_TEXT, *IPTABLES[:2]
    texts = {each: subprocess.run(COMMANDS[each].split(), capture_output=True, text=True).stdout for each in sources}
    return texts | read_kernel_state()


def loaded(machine):
    (job,) = jobs("exceptions", config=str(Path("wg0.conf").absolute()), machine=machine)
    return job, make_setup(job).plan, LoadedRules(texts=in_fresh_namespace(load, job))


def fixes_for(machine):
    job, plan, rules = loaded(machine)
    tape, known = Tape("wg-quick"), Known(tunnels=("wg0",), sources=plan.lan.device, marks=(51820,), split_dns=False)
    tape.plan, tape.header = plan, structs.replace(tape.header, plan=plan)
    tried = FirewallTried(at=1.1, until=1.2, paths=PATHS, known=known, unfiltered_guests=True)
    tape.up().add(Rules(at=1, until=1, loaded=rules), tried).finish()
    return advise(job, [Evidence("exceptions", Recording(tape.header, tape.sealed()))])


def ways_out(machine):
    _, plan, rules = loaded(machine)
    where = {"tunnels": ("wg0",), "uplink": "eth0", "sources": plan.lan.device, "hosts": plan.outside}
    setting = Setting(**where, marks=(51820,), harmless=harmless(plan))
    return [way.rule for way in analyse(read_ruleset(rules), setting).ways if way.rule != "no rule filters forward"]


def fixed(machine):
    """Return the fixes, having checked that they leave no way out."""
    fixes = fixes_for(machine)
    assert ways_out(machine)
    assert ways_out(apply(fixes, machine)) == []
    return fixes


def new_lines(fixes):
    return [[line.strip() for edit in fix.edits for line in edit.new] for fix in fixes]


@pytest.mark.parametrize(
    "allow",
    [(), ("lan", "lan:udp/53", "udp/123", "tcp/50-60", "udp/1024-65535", "icmp", "in:tcp/22", "link:tailscale0")],
)
@pytest.mark.parametrize("hook", ["true", "iptables -A INPUT -j ACCEPT"])
def test_no_kill_switch_is_one_cause(hook, allow):
    with_lines("DNS = 10.64.0.1", f"PostUp = {hook}")
    (fix,) = fixed(MachineOptions(allow=allow))
    file = "killswitch.nft" if hook == "true" else "killswitch.rules"
    assert (fix.id, [(edit.file, edit.option) for edit in fix.edits]) == ("no-kill-switch", [(file, "--firewall")])


@pytest.mark.parametrize("hook", ["forward", "postrouting"])
def test_a_rule_for_dhcp_that_guests_can_use_is_closed(hook):
    rules = f'oifname {{ "lo", "wg0" }} accept\n{ENDPOINT}\nudp sport 68 udp dport 67 accept\n'
    chain = f"chain guests {{ type filter hook {hook} priority 0; policy drop;\n{rules}}}"
    assert len(fixed(nft(rules, forward=chain))) == 1


def test_a_split_tunnel_keeps_its_way_around():
    with_lines("AllowedIPs = 10.64.0.0/16", instead_of="AllowedIPs = 0.0.0.0/0,::0/0")
    (fix,) = fixed(MachineOptions())
    assert new_lines([fix])[0][-3:] == ["ip daddr 10.64.0.0/16 drop", "}", "}"]


def test_an_accept_that_no_leak_needs_is_not_blamed():
    Path("open.v4").write_text(
        "*filter\n-A OUTPUT -p tcp -j ACCEPT\n-A OUTPUT -d 192.0.2.66 -p udp -j ACCEPT\nCOMMIT\n"
    )
    assert [fix.id for fix in fixed(MachineOptions(firewall=("open.v4",)))] == ["no-kill-switch"]


def test_open_ipv6_and_a_rule_for_ipv4_do_not_hide_each_other():
    fixes = fixed(MachineOptions(firewall=("iptables-S.txt",)))
    assert [(fix.id, fix.closed_by) for fix in fixes] == [("family-open", None), ("rule", 1), ("rule", 1)]


def test_a_rule_that_neighbour_discovery_needs_is_narrowed():
    (fix,) = fixed(MachineOptions(firewall=("tight.v4", "nd.v6")))
    assert (fix.edits[0].file, fix.edits[0].line) == ("nd.v6", 5)
    assert new_lines([fix]) == [["-A OUTPUT -p ipv6-icmp --icmpv6-type 135 -j ACCEPT"]]


def test_a_machine_with_docker_keeps_its_rules_and_gets_one_last_check():
    before = Path("machine.v4").read_text().splitlines()
    fixes = fixed(MachineOptions(firewall=("machine.v4", "machine.v6")))
    assert "ESTABLISHED" in fixes[0].cause
    assert ("-o tailscale0" in fixes[1].cause, fixes[1].allow) == (True, ("link:tailscale0",))
    assert {fix.closed_by for fix in fixes[1:]} == {1}
    four, six = fixes[0].edits
    shown = six.diff_after(four)
    assert shown[:2] == ["+ *mangle", "  (the same 6 lines as in machine.v4, from `:killswitch - [0:0]` on)"]
    assert shown[2:] == six.diff[7:]
    assert not [fix for fix in fixes if fix.cause.startswith("missing")]
    assert set(before) <= set(Path("machine.v4").read_text().splitlines())


def test_a_fix_opens_no_link_that_only_has_the_name_of_an_inner_one():
    with_lines("PostUp = ip link add eth0 type veth peer name far; ip link add br-lan link eth0 type macvlan")
    machine = nft('oifname { "lo", "wg0" } accept', ENDPOINT, 'oifname "br-lan" accept')
    assert new_lines(fixed(machine)) == [[]]


def test_a_gateway_goes_on_forwarding_through_its_tunnel():
    assert new_lines(fixed(MachineOptions(firewall=("gateway.nft",)))) == [
        ['oifname "wg0" ct state established,related accept', 'iifname "wg0" ct state established,related accept'],
        ['oifname "wg0" iifname "eth0" ip saddr 192.168.1.0/24 accept'],
    ]


def test_a_rule_behind_another_is_found_in_the_same_audit():
    machine = nft('oifname { "lo", "wg0" } accept', ENDPOINT, "tcp dport { https, 80 } accept", "tcp dport 443 accept")
    fixes = fixed(machine)
    assert (new_lines(fixes), [fix.allow for fix in fixes]) == ([[], []], [("tcp/80", "tcp/443"), ("tcp/443",)])


def test_a_rule_that_the_tunnel_needs_is_narrowed_to_it():
    (fix,) = fixed(nft('oifname "lo" accept; oifname "wg0" accept; udp dport 51820 accept # the tunnel'))
    assert new_lines([fix]) == [[f'oifname "lo" accept; oifname "wg0" accept; {ENDPOINT} # the tunnel']]


def test_a_hook_is_changed_together_with_the_one_that_undoes_it():
    rule = "OUTPUT -p tcp --dport smtp -j ACCEPT"
    with_lines(f"PostUp = echo up; iptables -I {rule}", f"PreDown = iptables -D {rule}")
    Path("closed.v6").write_text("*filter\n:OUTPUT DROP [0:0]\nCOMMIT\n")
    (fix,) = fixed(MachineOptions(firewall=("tight.v4", "closed.v6")))
    assert (new_lines([fix]), fix.allow) == ([["PostUp = echo up; true", "PreDown = true"]], ("tcp/25",))


def test_a_hook_that_would_flush_the_new_rules_is_changed():
    with_lines("PostUp = nft flush ruleset")
    (fix,) = fixed(MachineOptions())
    assert fix.edits[-1].new == ("PostUp = true",)


def test_a_line_that_holds_a_key_is_never_quoted():
    key = "GFYUOqiJ8wbsFesmqXYeYZyqNXFWj+CCvAM87sb+u3U="
    with_lines(f"PostUp = : {key}; iptables -I OUTPUT -p tcp --dport 25 -j ACCEPT")
    assert key not in repr(fixed(MachineOptions(firewall=("tight.v4",))))


def test_no_rules_are_given_that_would_keep_the_endpoint_from_being_looked_up():
    with_lines("Endpoint = vpn.example:51820", instead_of="Endpoint = 198.51.100.7:51820")
    (fix,) = fixes_for(MachineOptions())
    assert (fix.edits, "--allow lan:udp/53" in fix.text) == ((), True)
    assert fixed(MachineOptions(allow=("lan:udp/53",)))[0].edits


def test_a_tunnel_for_one_user_leaves_the_others_alone():
    (fix,) = fixed(MachineOptions(user="1002", allow=("lan",)))
    assert any(line.startswith("ip daddr 10.64.12.34 drop") for line in new_lines([fix])[0])
    assert new_lines([fix])[0][-3] == "meta skuid 1002 drop"


@pytest.mark.parametrize(
    ("rule", "allow"),
    [
        ("ip daddr 192.0.2.0/25 udp dport 6000-6010 accept", ("192.0.2.0/25:udp/6000-6010",)),
        ("ip6 daddr 2001:db8:7::/48 tcp dport 22 accept", ("[2001:db8:7::/48]:tcp/22",)),
        ("meta l4proto { tcp, udp } th dport 123 accept", ("tcp/123", "udp/123")),
        ("ip protocol icmp accept", ("icmp",)),
        ('oifname "tailscale0" accept', ("link:tailscale0",)),
        ("meta skuid 0 accept", ()),
        ("tcp dport 1024-65535 accept", ()),
    ],
)
def test_a_suggested_allow_covers_the_whole_rule(rule, allow):
    (fix,) = fixes_for(nft('oifname { "lo", "wg0" } accept', ENDPOINT, rule))
    assert fix.allow == allow
    assert bool(ways_out(MachineOptions(firewall=("own.nft",), allow=allow))) == (not allow)


def test_the_rule_that_rewrites_is_blamed_and_not_the_one_for_the_tunnel():
    nat = "chain nat { type nat hook output priority -100; udp dport 51820 dnat ip to 192.0.2.66; }"
    machine = nft('oifname { "lo", "wg0" } accept', ENDPOINT, forward=f"{NO_FORWARDING}\n  {nat}")
    Path("own.nft").write_text(Path("own.nft").read_text().replace("output priority 0", "output priority -150"))
    assert [(fix.id, "dnat" in fix.cause) for fix in fixed(machine)] == [("rewrite", True)]


@pytest.mark.parametrize("order", [1, -1])
def test_moments_whose_sets_differ_share_no_analysis(order):
    rule, moments = "ip daddr @servers udp dport 51820 accept", []
    servers = "set servers { type ipv4_addr; elements = { 198.51.100.7 } }"
    machine = nft('oifname { "lo", "wg0" } accept', rule, forward=f"{servers}\n  {NO_FORWARDING}")
    for question in "reload", "exceptions":
        _, plan, texts = loaded(machine)
        known = Known(tunnels=("wg0",), sources=plan.lan.device, marks=(51820,), split_dns=False)
        moments.append(Moment(question=question, leaked=True, phase="running", loaded=texts, known=known, paths=PATHS))
        with_lines("DNS = 10.64.0.1", "PostUp = nft add element inet ks servers { 203.0.113.80 }")
    causes = find_causes(moments[::order], Trials(plan, ("wg0",)), has_own_rules=True)
    assert [(rule in cause.title, cause.leaks_in) for cause in causes] == [(True, {"exceptions"})]


def test_a_cause_that_is_only_in_doubt_is_not_said_to_leak():
    rules = "tcp dport 587 accept", "udp dport 123 meta length 9999 accept"
    _, plan, texts = loaded(nft('oifname { "lo", "wg0" } accept', ENDPOINT, *rules))
    known = Known(tunnels=("wg0",), sources=plan.lan.device, marks=(51820,), split_dns=False)
    leaking = Moment(question="exceptions", leaked=True, phase="running", loaded=texts, known=known, paths=PATHS)

    def shown(*moments):
        causes = find_causes(moments, Trials(plan, ("wg0",)), has_own_rules=True)
        return [cause.leaks_in for rule in rules for cause in causes if rule in cause.title]

    assert shown(leaking, replace(leaking, question="reload", leaked=False)) == [{"exceptions"}, set()]
    assert shown(replace(leaking, captured={f"inet ks out: {rules[1]}": True})) == [{"exceptions"}] * 2
    fix = Fix(id="rule", cause="", questions=("reload", "exceptions"), unsure_in=("reload",), packet="", text="")
    assert fix.lines == [("leaks in", "exceptions"), ("unsure in", "reload")]
