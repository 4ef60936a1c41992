from tunery_cli.main import main

main()
