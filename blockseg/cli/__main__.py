from blockseg.cli import main

main(prog_name="blockseg")
