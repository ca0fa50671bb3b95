from jaxdef.cli import main

main()
