from mm_assets.cli import main

main()
