"""How long work tells its caller where it has got to."""

from collections.abc import Callable

Progress = Callable[[str, float], None]  # a stage's name, and the fraction of it that is done
