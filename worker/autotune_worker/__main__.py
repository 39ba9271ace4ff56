from autotune_worker.cli import main

main()
