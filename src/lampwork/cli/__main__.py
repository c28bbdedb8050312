from lampwork.cli import main

main()
