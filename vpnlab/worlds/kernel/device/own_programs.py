"""Names the lab's own Python programs on the device. Only these and `Job.own_module` have a warm start."""

PROBE = "vpnlab.probe"
SENDERS = ("vpnlab.probe.examples", "vpnlab.probe.sweep")
