from shmarray._cli import main

main()
