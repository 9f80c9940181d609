"""These tests run only in the virtual machine of `make test-kernel`."""

import os

collect_ignore_glob = [] if "VM_OUT" in os.environ else ["test_*.py"]
