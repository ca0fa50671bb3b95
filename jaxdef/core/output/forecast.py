"""How far a run of attacks has come, and how long it has left. `progress` displays this.

A run consists of *parts*, such as one attack on one chunk of images. A part runs *passes*, and a
pass is one loop over images. Speed is measured from a loop's first report, which leaves out the
time that it took to compile. These times are only ever displayed, and decide nothing.
"""

import dataclasses

# A loop's speed is trusted once it has done this share of its work since its first report.
_LEAST_SHARE = 0.02


def duration_text(seconds: float) -> str:
    """Such as `40 s`, `12 min` or `2.5 h`."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@dataclasses.dataclass
class Forecast:
    """The state of one run. Every method that needs the time is given it, in seconds."""

    size_left: float
    """Of the parts that have not begun, in images."""
    part: str = ""
    activity: str = ""
    """The pass that is running, or the side work."""
    images: int = 0
    """Those of this part that can be broken, and `broken` of which are."""
    broken: int = 0
    is_side_work: bool = False
    _size: float = 0
    _part_began: float = 0
    _timed_size: float = 0
    _timed_seconds: float = 0
    _work: float = 1
    _later_work: float = 0
    _seconds_per_work: float | None = None
    _first_report: tuple[float, float] | None = None
    _share_done: float = 0

    def begin_part(self, name: str, size: float, now: float) -> None:
        self.part, self.images, self.broken = name, 0, 0
        self.size_left, self._size, self._part_began = max(self.size_left - size, 0), size, now
        self._seconds_per_work = None
        self.expect(1, 0)
        self.begin_pass("")

    def end_part(self, now: float) -> None:
        """Learn from the part's time, unless it searched nothing, as when it was cached."""
        if self.images:
            self._timed_size += self._size
            self._timed_seconds += now - self._part_began

    def expect(self, work: float, later_work: float) -> None:
        """The next pass has this much work, and the passes after it have `later_work`."""
        self._work, self._later_work = max(work, 1), later_work

    def begin_pass(self, name: str) -> None:
        self.activity, self._first_report, self._share_done = name, None, 0

    def report(self, share_done: float, now: float) -> None:
        """The pass has done this share of its work. A later loop, such as a retry, is ignored."""
        if share_done < self._share_done:
            return
        self._share_done = share_done
        self._first_report = self._first_report or (now, share_done)
        began, share_before = self._first_report
        if share_done - share_before >= _LEAST_SHARE:
            self._seconds_per_work = (now - began) / (share_done - share_before) / self._work

    def seconds_left(self, now: float) -> float | None:
        """For the whole run; None until there is a speed to go by."""
        if self.is_side_work and not self.size_left:  # Its own length is not forecast.
            return None
        spent = now - self._part_began
        typical = self._timed_seconds / self._timed_size if self._timed_size else None
        if self._seconds_per_work is not None:
            work = (1 - self._share_done) * self._work + self._later_work
            in_part = work * self._seconds_per_work
        elif typical is not None:
            in_part = max(typical * self._size - spent, 0)
        else:
            return None
        return in_part + self.size_left * (typical or (spent + in_part) / max(self._size, 1))

    def text(self, now: float) -> str:
        """Such as `auto, short-anneal: 36 of 140 images broken, about 2 min left`."""
        facts = [f"{self.broken:,} of {self.images:,} images broken"] if self.images else []
        if (left := self.seconds_left(now)) is not None:
            facts.append(f"about {duration_text(left)} left")
        title = ", ".join(filter(None, (self.part, self.activity)))
        return ": ".join(filter(None, (title, ", ".join(facts))))
