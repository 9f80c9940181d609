import pytest

from vpnlab.worlds.kernel.network.added_links import End, why_not_fresh, why_not_joined

NEAR, FAR = End(5, 1001, up=False, leads_to_other=True), End(1001, 5, up=False, leads_to_other=True)


@pytest.mark.parametrize("change", [{"up": True}, {"peer": 7}, {"leads_to_other": False}], ids=str)
def test_a_link_must_be_down_and_end_where_it_was_put(change):
    assert why_not_joined(NEAR, FAR) is None
    assert why_not_joined(NEAR._replace(**change), FAR) and why_not_joined(NEAR, FAR._replace(**change))


def test_a_guests_namespace_must_be_fresh_and_have_no_way_out():
    assert why_not_fresh(3, [1, 2], {"lo": False, "sit0": False}) is None
    assert why_not_fresh(2, [1, 2], {"lo": False}) == "is not fresh"
    assert "eth0" in why_not_fresh(3, [1, 2], {"lo": False, "eth0": True})
