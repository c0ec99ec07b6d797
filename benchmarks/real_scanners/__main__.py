from benchmarks.real_scanners.runner import main

if __name__ == "__main__":
    main()
