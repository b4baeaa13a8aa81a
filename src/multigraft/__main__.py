from multigraft.cli.main import main

main()
