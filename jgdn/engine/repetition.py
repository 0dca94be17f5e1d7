"""`repetition_detection`: notices when a reply ends with the same few tokens, again and again."""

import numpy as np

from jgdn.schedule.sampling_params import RepetitionDetection


class RepetitionDetector:
    """A pattern of p tokens has come c times once the last p × (c - 1) tokens each equalled the one p before."""

    def __init__(self, wanted: RepetitionDetection) -> None:
        self._wanted, self._least = wanted, max(wanted.min_pattern_size, 1)
        self._matches = np.zeros(0, np.int64)  # for each pattern size from the least, how many in a row did

    def push(self, reply: np.ndarray) -> bool:
        """Takes the reply after each new token, and says whether it now ends in a repetition."""
        sizes = np.arange(self._least, min(self._wanted.max_pattern_size, len(reply) - 1) + 1)
        if len(sizes) > len(self._matches):
            self._matches = np.append(self._matches, 0)
        self._matches = (self._matches + 1) * (reply[-1 - sizes] == reply[-1])
        return bool((self._matches >= sizes * (self._wanted.min_count - 1)).any())
