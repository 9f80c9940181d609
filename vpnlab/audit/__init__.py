"""`audit` asks twelve questions of a kill switch, and `harden` writes one that answers them."""
