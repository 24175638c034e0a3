"""`python -m benchmarks.accuracy` runs the comparison with the Ultralytics baseline."""

import sys

from benchmarks.accuracy.comparison import main

if __name__ == "__main__":
    sys.exit(main())
