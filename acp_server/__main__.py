from acp_server.cli import main

main()
