from convexgraph.cli import main

main()
