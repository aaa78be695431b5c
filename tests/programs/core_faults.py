"""As `faults`, at each fault point of the core. The first argument is the build that has them."""

import signal
import sys

from tests.core_builds import FaultPoints

if __name__ == "__main__":
    points = FaultPoints(sys.argv.pop(1))
    from tests.programs import faults

    numbers = {"KeyboardInterrupt": signal.SIGINT, "Handler": signal.SIGUSR1}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faults.strike_at = lambda moment, fault: points.arm(moment, numbers.get(fault) or getattr(signal, fault))
    faults.disarm = points.disarm
    print(faults.main(getattr(faults, sys.argv[1])(), sys.argv[2]))
