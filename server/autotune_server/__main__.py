from autotune_server.cli import main

main()
