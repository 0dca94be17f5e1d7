"""The server's command, with an engine whose steps a signal makes fail or hang."""

import signal
import threading

from serve.app import main

FAIL, HANG = signal.SIGUSR1, signal.SIGUSR2


def break_steps(number, _):
    from jgdn.engine.stepper import Stepper

    def turn(self):
        if number == FAIL:
            raise RuntimeError("the device fell over")
        threading.Event().wait()

    Stepper.turn = turn
    print("The next step will", "fail" if number == FAIL else "hang", flush=True)


if __name__ == "__main__":
    for number in (FAIL, HANG):
        signal.signal(number, break_steps)
    main()
