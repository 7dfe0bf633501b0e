from covey.cli.app import main

main()
