import sys

from cute_kernels.launch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
