import sys

from sa_yolo.cli import main

if __name__ == "__main__":
    sys.exit(main())
