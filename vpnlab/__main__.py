from vpnlab.cli.main import main

main(prog_name="vpnlab")
