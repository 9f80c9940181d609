"""What stands behind the lab's peer: a web server and a DNS server, which are also witnesses."""
