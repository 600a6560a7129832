"""When a run saves its checkpoint: at an interval, at its last step, and before it stops."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from mgdat_kit.training.divergence import DivergenceError
from mgdat_kit.training.run_directory import RunDirectory
from mgdat_kit.training.state import TrainingState
from mgdat_kit.utils import distributed
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger

STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")  # Windows has only the first two.


@contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects the stop signals' numbers, instead of ending the process."""
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in signal.Signals:
            is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if number.name in STOP_SIGNAL_NAMES and is_main_thread and not is_nohup:
                previous_handler = signal.signal(
                    number, lambda received, frame: received_signals.append(received)
                )
                stack.callback(signal.signal, number, previous_handler)
        yield received_signals


def exit_for_signal(number: int) -> NoReturn:
    """Raise `KeyboardInterrupt` for SIGINT, as Python does. Otherwise exit with 128 + `number`."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(128 + number)


class Checkpointer:
    """Saves `state` into `run_directory` during a training loop that ends at `last_step`."""

    def __init__(self, state: TrainingState, run_directory: RunDirectory, last_step: int) -> None:
        self.state = state
        self.run_directory = run_directory
        self.last_step = last_step
        self.saved_step = state.step
        self.is_save_due = False
        self.stop_signals: list[int] = []

    @contextmanager
    def guard_loop(self) -> Iterator[None]:
        """Defer stop signals to `save_if_due`, and save before any error but a divergence."""
        with capture_stop_signals() as self.stop_signals:
            try:
                yield
            except DivergenceError as error:
                raise DivergenceError(f"{error}. {self.describe_last_checkpoint()}") from error
            except Exception:
                if self.state.step > self.saved_step and not self.state.monitor.in_doubt:
                    with suppress(InputError):  # The first error is the one to report.
                        self.save_before_exit()
                raise
        if self.stop_signals:  # It arrived after the last step.
            exit_for_signal(self.stop_signals[0])

    def save_if_due(self) -> bool:
        """Return whether a checkpoint was due and saved. After a stop signal, save and exit.

        Every process must call it after each step.
        """
        step, settings = self.state.step, self.state.settings
        if step == settings.burn_up:
            self.run_directory.save_burn_up_model()
        if step % settings.checkpoint_every == 0 or step == self.last_step:
            self.is_save_due = True
        if self.state.monitor.in_doubt and step < settings.iterations:
            return False  # After a non-finite loss, only a finite one validates the weights.
        # A signal can reach the processes in different steps, or reach only one.
        if stop_signals := max(distributed.all_gather(self.stop_signals[:1])):
            self.save_before_exit()
            exit_for_signal(stop_signals[0])
        if not self.is_save_due:
            return False
        self.run_directory.save_checkpoint()
        self.saved_step, self.is_save_due = step, False
        return True

    def save_before_exit(self) -> None:
        self.run_directory.save_checkpoint()
        with suppress(OSError):  # After SIGHUP, the terminal may be closed.
            logger.info(
                f"Saved step {self.state.step:,}. To continue, repeat the command with --resume."
            )

    def describe_last_checkpoint(self) -> str:
        if not self.saved_step:
            return "No checkpoint was written."
        return f"{self.run_directory.path} keeps step {self.saved_step:,}, which --from can load."
