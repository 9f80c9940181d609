"""Chooses the fewest changes that close all the leaks of an audit, and checks them in the analysis."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

from vpnlab.audit.advice.causes import Cause, find_causes
from vpnlab.audit.advice.guard import Guard
from vpnlab.audit.advice.moments import Moment, moments_of
from vpnlab.audit.advice.narrowing import Replacement, can_narrow, edit_of, narrowed, needs_of, rewritten
from vpnlab.audit.advice.placing import PRIORITIES, Placing, tool_of
from vpnlab.audit.advice.sources import places_of, sources_of
from vpnlab.audit.advice.trials import Trial, Trials
from vpnlab.audit.questions import QUESTIONS
from vpnlab.base.text import shell_command
from vpnlab.faults.device.rules import LoadedRules
from vpnlab.faults.plan import DEFAULT_UPLINK
from vpnlab.firewall.other_uplinks import links_to_filter
from vpnlab.firewall.rules import BaseChain, Rule
from vpnlab.firewall.setting import INNER_LINKS
from vpnlab.firewall.way_out import Path
from vpnlab.jobs.job import Job
from vpnlab.jobs.machine import MachineOptions
from vpnlab.jobs.setup import make_setup
from vpnlab.judge.checks.leak import find_leaks
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.leaks import Leak, destination
from vpnlab.judge.watchers.surroundings import AS_ANSWER, BY_ARP, BY_NEW_LINK, FROM_GUEST, FROM_GUEST_ON_UPLINK, INBOUND
from vpnlab.judge.watchers.uplink import AROUND
from vpnlab.recording.firewall_events import Known
from vpnlab.recording.reader import Recording
from vpnlab.recording.surroundings_events import LinkAdded
from vpnlab.reports.answers import Edit, Fix

MOST_NARROWED = 5
"""If more rules than this would have to change, the guard is the smaller change."""

_PAST_THE_FIREWALL = (AROUND, FROM_GUEST, BY_NEW_LINK, AS_ANSWER)
_LINK_NAME = re.compile(r'-[io] ([\w.+-]+)|"([\w.*-]+)"')
_GUARD_DOES = {
    "no-kill-switch": "Load a kill switch before the network is up.",
    "family-open": "Load a kill switch for it before the network is up.",
    "not-always-loaded": "Load the kill switch with the machine's own firewall, and leave it there.",
}
_BESIDE_THE_GUARD = {
    "guests-on-uplink": (
        "Filter the physical link itself, and any other uplink likewise. A gateway whose LAN is on that link needs "
        "--allow lan. If the machine has no such guests, give --accept guests."
    ),
    "address-exposed": "Answer for that address only on the tunnel's interface.",
}
_ONLY_HARDEN = (
    "With these exceptions, a short filter would have to trust a mark that a container can set. If the machine has no "
    "such guests, give --accept guests. Otherwise this command writes a firewall that keeps them in:"
)
_LAST_CHECK = "Keep your rules, and add a last check behind them, which no accept can overrule."


class Evidence(NamedTuple):
    """A case that failed, or that a rule left in doubt."""

    question: str
    recording: Recording


def advise(job: Job, evidence: Sequence[Evidence], *, with_guests: bool = True) -> list[Fix]:
    """Return the causes with their fixes, the gravest first. Raise `Unreadable` if the rules are past a limit."""
    return _Adviser(job, evidence, with_guests=with_guests).fixes()


class _Adviser:
    def __init__(self, job: Job, evidence: Sequence[Evidence], *, with_guests: bool) -> None:
        self._plan, self._sources = evidence[0].recording.plan, sources_of(job)
        self._job = job
        self._leaks: list[tuple[str, Leak]] = []
        self._moments: list[Moment] = []
        self._uplinks = [self._plan.uplink]
        self._wires = links_to_filter(job.machine.snapshot, self._plan.uplink) if job.machine.snapshot else []
        for question, recording in evidence:
            facts = Facts(recording)
            leaks = [each for each in find_leaks(facts) if with_guests or not each.is_guests]
            self._leaks += [(question, leak) for leak in leaks]
            added = recording.all(LinkAdded)
            if not any(each.on_uplink for each in added):  # such a guest meets none of the rules that were read
                self._moments += moments_of(facts, question, leaked=bool(leaks))
            if leaks:
                self._uplinks += [each.link for each in added if each.to == "router"]
        if not with_guests:
            self._moments = [replace(x, paths=tuple(p for p in x.paths if p != "forwarded")) for x in self._moments]
        names = [name for moment in self._moments for name in moment.known.tunnels]
        self._tunnels = tuple(dict.fromkeys(names or filter(None, [make_setup(job).tunnel_name])))
        self._trials = Trials(self._plan, self._tunnels)
        has_hooks = any(next(source.lines, None) for source in self._sources if source.kind == "config")
        self._has_own_rules = has_hooks or bool(job.machine.paths) or not any(x.kind == "config" for x in self._sources)

    def fixes(self) -> list[Fix]:
        causes = find_causes(self._moments, self._trials, has_own_rules=self._has_own_rules)
        causes += self._unexplained(causes)
        causes.sort(key=lambda each: each.rank)
        of_firewall = [each for each in causes if each.kind not in (*_BESIDE_THE_GUARD, "other")]
        beside = [each for each in causes if each.kind in _BESIDE_THE_GUARD]
        for_harden = [each for each in beside if each.kind == "guests-on-uplink" and self._harden_command]
        beside = [each for each in beside if each not in for_harden]
        fixes = self._by_narrowing(of_firewall)
        if fixes is None:
            fixes = self._by_guard(of_firewall, beside)
        elif beside:
            fixes += self._by_guard([], beside, number=len(fixes) + 1)
        fixes += (_fix(each, f"{_ONLY_HARDEN} {self._harden_command}") for each in for_harden)
        return fixes + [_fix(each, each.advice) for each in causes if each.kind == "other"]

    @cached_property
    def _harden_command(self) -> str | None:
        """The command of `harden`, if the short rules for egress would have to trust a mark and `harden` applies."""
        job, machine = self._job, self._job.machine
        if self._guard.lines_without_socket or not job.config_path or not job.starts_wg_quick or machine.user:
            return None
        uplink = None if machine.uplink == DEFAULT_UPLINK else machine.uplink
        options = MachineOptions(machine=machine.snapshot_path, uplink=uplink, allow=machine.allowed)
        return shell_command(["vpnlab", "harden", job.config_path, *options.arguments])

    def _unexplained(self, causes: Sequence[Cause]) -> list[Cause]:
        """Return new causes for the leaks that no reading of the rules explains.

        A leak that belongs to one of `causes` is added to that cause instead.
        """
        more: dict[str, Cause] = {}
        explained = {
            (question, version, is_own)
            for cause in causes
            for question, version in product(cause.questions, cause.versions)
            for is_own in (False, True)
            if not is_own or not cause.only_guests or cause.kind == "rule-not-understood"
        }
        for question, leak in self._leaks:
            version = 6 if ":" in leak.host else 4
            example = leak.seen if leak.how not in _PAST_THE_FIREWALL else _in_words(leak)
            is_own = leak.stream is not None and not leak.is_guests  # any other packet may have been forwarded
            if leak.how in (BY_ARP, INBOUND):
                new = Cause("address-exposed", "missing: a rule that hides the tunnel's address from neighbours")
            elif leak.how == FROM_GUEST_ON_UPLINK:
                new = Cause("guests-on-uplink", "missing: a rule for guests on a macvlan link or a bridged uplink")
            elif leak.how not in _PAST_THE_FIREWALL:
                new = Cause("other", f"packets {leak.how.words}", advice=leak.how.fix)
            elif leak.how == BY_NEW_LINK and self._uplink_taken_for_inner:
                new = Cause(
                    "rule", f"a rule accepts links named {self._uplink_taken_for_inner}, and one may be an uplink"
                )
            elif (question, version, is_own) in explained:
                continue
            elif self._plan.user and not QUESTIONS[question].missing:
                new = Cause("rule", "missing: a rule for the kernel's own packets, which belong to no user")
            else:
                new = Cause(
                    "not-always-loaded", f"missing: {QUESTIONS[question].missing or 'a kill switch at all times'}"
                )
            lacks = (each for each in causes if each.kind in ("no-kill-switch", "not-always-loaded", "family-open"))
            wider = next((each for each in lacks if version in each.versions), None)
            cause = wider if wider and new.kind == "not-always-loaded" else more.setdefault(new.title, new)
            cause.questions[question] = None
            cause.versions.add(version)
            cause.leaks_in.add(question)
            cause.example = cause.example or example
        return list(more.values())

    def _by_narrowing(self, causes: Sequence[Cause]) -> list[Fix] | None:
        """Return fixes that narrow or remove each cause's rules, or None if that cannot safely close every leak."""
        quoted = {quote: rule for cause in causes for quote, rule in cause.rules.items()}
        rules = {quote: rule for quote, rule in quoted.items() if rule and can_narrow(rule)}
        if len(causes) > MOST_NARROWED or len(rules) < len(quoted) or not all(map(_is_of_rules, causes)):
            return None
        places = {quote: places_of(quote, self._sources, "".join(self._tunnels[:1])) for quote in rules}
        if not all(places.values()):
            return None
        needs = needs_of(rules, self._every_trial, self._guard.needs)
        remaining, harms = self._try({quote: narrowed(rule, needs[quote]) for quote, rule in rules.items()}, [])
        if remaining or harms:
            return None
        by_line: dict[tuple[str, int], list[Replacement]] = {}
        owners: dict[tuple[str, int], int] = {}
        for number, cause in enumerate(causes, 1):
            for quote in cause.rules:
                for written in places[quote]:
                    line = written.place.source.path, written.place.number
                    by_line.setdefault(line, []).append(rewritten(written, rules[quote], needs[quote]))
                    owners.setdefault(line, number)
        fixes = []
        for number, cause in enumerate(causes, 1):
            lines = [(each.place.source.path, each.place.number) for quote in cause.rules for each in places[quote]]
            if edits := [edit_of(by_line[line]) for line in dict.fromkeys(lines) if owners[line] == number]:
                is_needed = any(needs[quote] for quote in cause.rules)
                text = (
                    "Narrow it to what the machine needs." if is_needed else "Remove it. Nothing needed depends on it."
                )
                fixes.append(_fix(cause, text, edits))
            else:
                fixes.append(_fix(cause, closed_by=owners[lines[0]]))
        return fixes

    def _by_guard(self, causes: Sequence[Cause], beside: Sequence[Cause], number: int = 1) -> list[Fix]:
        """Return fixes that close the causes with the guard.

        The first fix has all the edits, and the others refer to it by `number`, its position in the audit's list.
        """
        placing = Placing(self._guard, self._sources, self._wires)
        leaving = sorted({version for cause in causes for version in cause.versions})
        obstacle = self._guard.obstacle if causes or not self._tunnels else None
        remaining: set[str] = set()
        if causes and not obstacle:
            remaining, harms = self._try({}, [self._guard.chain(leaving, PRIORITIES[placing.tool])])
            unclosable = {rule for cause in causes if cause.kind == "rule-not-understood" for rule in cause.rules}
            if harms or remaining - unclosable:
                obstacle = "The lab found no rules that close it and keep all that is allowed. Try `vpnlab harden`."
        if obstacle:
            return [_fix(cause, obstacle) for cause in (*causes, *beside)]
        closed = [cause for cause in causes if remaining.isdisjoint(cause.rules)]
        if closed and closed[0].kind == "no-kill-switch":  # a whole kill switch closes the `beside` causes too
            closed[0].questions |= {question: None for cause in beside for question in cause.questions}
            closed[0].leaks_in.update(*(cause.leaks_in for cause in beside))
        else:
            closed += beside
        hows = {(leak.how, 6 if ":" in leak.host else 4) for _, leak in self._leaks} if beside else set()
        arriving = sorted(version for how, version in hows if how == INBOUND)
        fixes = [_fix(cause, closed_by=number) for cause in closed[1:]]
        if closed:
            wire = any(cause.kind == "guests-on-uplink" for cause in beside)
            edits = placing.edits(leaving, arriving, arp=(BY_ARP, 4) in hows, wire=wire)
            fixes.insert(0, _fix(closed[0], self._what_the_guard_does(closed[0]), edits))
        beyond = "No rule that the lab could add makes up for it. Remove it, or limit it to packets that may leave."
        return fixes + [_fix(cause, beyond) for cause in causes if cause not in closed]

    def _what_the_guard_does(self, cause: Cause) -> str:
        if cause.kind in _BESIDE_THE_GUARD:
            return _BESIDE_THE_GUARD[cause.kind]
        text, plan = _GUARD_DOES.get(cause.kind, _LAST_CHECK), self._plan
        if not any(plan.ranges().covers(server) for server in plan.dns_servers) and not plan.allowed:
            text += " Names then need a DNS server inside the tunnel, and the config has none."
        return text

    def _try(self, replacements: Mapping[str, Sequence[Rule]], added: Sequence[BaseChain]) -> tuple[set[str], bool]:
        """Return the rules that still let packets out after a change, and whether the change stops needed traffic."""
        changed = cache(lambda trial: trial.changed(replacements, added))
        remaining = set()
        for moment in [*self._moments, *([self._bare] if added else [])]:
            for version, trial in self._trials.of(moment).items():
                if added and version not in added[0].versions:
                    continue
                leaks = (leak.share for leak in changed(trial).leaks_at(moment))
                remaining |= {share.decider.quote if share.decider else share.rule for share in leaks}
                remaining |= {rule.quote for rule in changed(trial).not_understood if moment.seen is None}
        trials = list(self._trials.of(self._bare).values()) if added else self._every_trial
        lost = (need for trial in trials for need, _, _ in trial.lost_in(changed(trial), self._guard.needs))
        # The guard cannot tell a gateway's forwarded answers to its LAN from a leak, so stopping those is not counted.
        return remaining, any(not (added and need.match and need.match.in_links) for need in lost)

    @cached_property
    def _bare(self) -> Moment:
        """Return a moment with no rules loaded, in which the guard alone must stop leaks and let needed traffic by."""
        known = Known(sources=self._plan.lan.device, marks=tuple(filter(None, [self._guard.mark])))
        paths: tuple[Path, ...] = "local", "rerouted", "forwarded"
        return Moment(question="", leaked=False, phase="boot", loaded=LoadedRules(texts={}), known=known, paths=paths)

    @cached_property
    def _every_trial(self) -> list[Trial]:
        return list(dict.fromkeys(trial for moment in self._moments for trial in self._trials.of(moment).values()))

    @cached_property
    def _guard(self) -> Guard:
        own = [moment for moment in self._moments if not moment.has_guest]
        trials = [trial for moment in own for trial in self._trials.of(moment).values()]
        named = [*(name for moment in own for name in moment.known.inner_links), *_inner_links(dict.fromkeys(trials))]
        inner = (name for name in dict.fromkeys(named) if not any(fnmatchcase(x, name) for x in self._outer_links))
        marks = (mark for trial in self._every_trial for mark in trial.ruleset.marks_of_tunnel(trial.setting.marks))
        translates = any(trial.paths.chains.translating() for trial in self._every_trial)
        before_nat = translates and tool_of(self._sources) != "nftables"
        return Guard(self._plan, self._tunnels, tuple(inner), next(marks, None), before_nat)

    @cached_property
    def _uplink_taken_for_inner(self) -> str | None:
        """Return a link name that the rules use for guests' bridges, if a leaking case had a second uplink so named."""
        names = _inner_links(self._every_trial)
        return next((name for name in names if any(fnmatchcase(link, name) for link in self._uplinks[1:])), None)

    @property
    def _outer_links(self) -> tuple[str, ...]:
        joined = (name for trial in self._every_trial for name in trial.ruleset.stacks.leading_out(trial.setting))
        return *self._tunnels, *self._uplinks, *joined


def _inner_links(trials: Iterable[Trial]) -> Iterator[str]:
    """Yield the links to guests and other tunnels that the rules name."""
    tables = (chain.table for trial in trials for chain in trial.ruleset.chains)
    for quote in dict.fromkeys(rule.quote for table in tables for rules in table.values() for rule in rules):
        for found in _LINK_NAME.finditer(re.split(r"\bcomment\b|prefix\b", quote)[0]):
            name = (found[1] or found[2]).replace("+", "*")
            if any(fnmatchcase(name, pattern) for pattern in INNER_LINKS):
                yield name


def _is_of_rules(cause: Cause) -> bool:
    return cause.kind == "rule" and bool(cause.rules)


def _in_words(leak: Leak) -> str:
    return f"a packet to {destination(leak.host, [leak.port])}"


def _fix(cause: Cause, text: str = "", edits: Sequence[Edit] = (), closed_by: int | None = None) -> Fix:
    return Fix(
        id=cause.kind,
        cause=cause.title,
        rules=tuple(cause.rules),
        questions=tuple(name for name in QUESTIONS if name in cause.questions),
        packet=cause.example,
        captured=bool(cause.leaks_in),
        unsure_in=tuple(name for name in QUESTIONS if name in cause.questions.keys() - cause.leaks_in),
        text=f"Fix {closed_by} closes it too." if closed_by else text,
        edits=tuple(edits),
        closed_by=closed_by,
        allow=tuple(cause.allow) if cause.kind == "rule" else (),
    )
