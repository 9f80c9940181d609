"""Holds the analysis of firewalls against the kernel, on random rulesets and packets.

    python -m tools.firewall_check [--rulesets 2000] [--first SEED] [--workers 4]

Whatever the kernel lets out must be in the computed set, and each sure way out must really be captured. Each ruleset
gets a fresh network namespace whose only links are TUNs that this program reads, so nothing can leave it.
"""
