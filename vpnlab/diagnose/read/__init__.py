"""What the machine says about itself. Nothing here sends a packet."""
