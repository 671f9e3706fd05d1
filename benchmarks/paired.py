"""BMCA, mean AUC and balanced log loss, with 95% intervals.

Two sets of answers share each resample of the lesions.
"""

import numpy as np

from dermray.resampling import Resampler, interval, recentred


class Paired:
    def __init__(self, truth, lesions):
        self._truth = truth
        self._resampler = Resampler(lesions, np.ones(len(truth)))

    def figures(self, probabilities):
        return _line(self._resampled(probabilities), "")

    def change(self, probabilities, base):
        return _line(self._resampled(probabilities) - self._resampled(base), "+")

    def _resampled(self, probabilities):
        truth, resampler = self._truth, self._resampler
        right, classes = probabilities.argmax(axis=1) == truth, probabilities.shape[1]
        loss = -np.log(probabilities[np.arange(len(truth)), truth] + 1e-12)
        hits, losses, counts = (resampler.totals(truth, classes, x) for x in (right, loss, 1.0))
        rankings = (resampler.rankings(truth == c, probabilities[:, c]) for c in range(classes))
        aucs = [recentred(exact.auc(), resampled.auc()) for exact, resampled in rankings]
        return np.array(
            [(hits / counts).mean(axis=1), np.mean(aucs, axis=0), (losses / counts).mean(axis=1)]
        )


def _line(figures, sign):
    def shown(figure, digits):
        values = figure[0], *(interval(figure) or (figure[0], figure[0]))
        return "{} ({} to {})".format(*(f"{value:{sign}.{digits}f}" for value in values))

    return f"BMCA {shown(figures[0], 3)}, AUC {shown(figures[1], 4)}, loss {shown(figures[2], 3)}"
