"""Multiple shooting: records cut into windows, each with an initial state that is learnt."""

from relode.optim.least_squares.shooting.objective import Decay, Shooting, StatePrior
from relode.optim.least_squares.shooting.output_map import OutputMap
from relode.optim.least_squares.shooting.tracks import Track, Tracks
from relode.optim.least_squares.shooting.windows import Windows, windows_of

__all__ = ["Decay", "OutputMap", "Shooting", "StatePrior", "Track", "Tracks", "Windows", "windows_of"]
