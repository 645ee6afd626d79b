from axiom_fleet.cli import main

if __name__ == "__main__":
    main()
