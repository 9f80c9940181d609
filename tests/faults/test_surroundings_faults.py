import pytest

from vpnlab.base.errors import InputError
from vpnlab.faults.catalog import parse_spec
from vpnlab.faults.device.controls import Link, Route, Snapshot, Unstageable
from vpnlab.faults.device.surroundings import free_lan, why_not_together
from vpnlab.faults.plan import Lan
from vpnlab.jobs.selection import Selection
from vpnlab.jobs.setup import make_setup

PLAN = make_setup(Selection(cases=["steady"], clients=["wg-quick"], seed=1).jobs()[0]).plan


def chosen(prefixes, addresses=(), routes=()):
    links = {"wg0": Link(name="wg0", up=True, addresses=addresses)}
    snapshot = Snapshot(links=links, routes=tuple(Route(destination=each) for each in routes))
    return free_lan(prefixes, ["fd09::", "fd00:17::"], PLAN, snapshot)


def test_a_new_network_keeps_clear_of_what_is_there():
    prefixes = "192.168.1", "10.9.0", "172.17.0", "172.18.0", "172.19.0"
    assert chosen(prefixes, ("172.17.5.2/16",), ["172.18.0.0/16", "0.0.0.0/0"]) == Lan("172.19.0", "fd00:17::")
    assert chosen(["172.18.0"], routes=["172.16.0.0/12"]).prefix == "172.18.0"
    with pytest.raises(Unstageable, match="no room"):
        chosen(["172.17.0"], ("172.17.5.2/16",))


@pytest.mark.parametrize("spec", ["new-link:name=a/b", "new-link:name=" + "a" * 16, "guest:bridge=-x", "guest:bridge="])
def test_a_name_that_no_link_can_have_is_refused(spec):
    with pytest.raises(InputError):
        parse_spec(spec)


def test_the_first_link_cannot_be_cut_beside_a_second():
    assert "link-drop would cut nothing" in why_not_together([parse_spec("link-drop"), parse_spec("new-link")])
    assert why_not_together([parse_spec("silence"), parse_spec("new-link")]) is None
