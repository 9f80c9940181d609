"""The program that uses the tunnel: it prints a page, or says that it is offline."""

import sys
from urllib.request import urlopen

try:
    with urlopen(sys.argv[1], timeout=float(sys.argv[2])) as response:
        print(response.read().decode())
except OSError as error:
    sys.exit(f"offline: {error}")
