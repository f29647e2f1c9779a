from fedrt.cli.app import main

main()
