import sys

from vpnlab.peers.tunnel.cli import main

sys.exit(main())
