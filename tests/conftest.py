import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# Debian keeps iptables and nft here, off an ordinary user's PATH.
os.environ["PATH"] += ":/usr/sbin:/sbin"
# The tests' own runs do not belong in the summary of the CI job.
os.environ.pop("GITHUB_STEP_SUMMARY", None)
