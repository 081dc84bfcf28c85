from convnetlab.cli import main

main()
