"""The `vpnlab` command. Each subcommand imports its machinery when it runs, so that --help is quick."""
