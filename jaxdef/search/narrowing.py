"""The numbers of lanes to choose from, when a search has fewer images than the usual lanes.

An idle lane costs as much as a busy one, but each number of lanes is another program to compile.
Work is counted and not timed, so that runs repeat exactly.
"""

from jaxdef.core.runtime.policy import policy

# Where kernels are tuned, a search gets the usual number of lanes divided by one of these.
_DIVISORS = 1, 8, 64


def narrowest(count: int, devices: int = 1) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12… lanes a device that holds `count`."""
    rows = -(-count // devices)
    power = 1 << (rows - 1).bit_length()
    return devices * (power * 3 // 4 if rows <= power * 3 // 4 else power)


def cheapest_width(usual: int, count: int, steps: int, lane_flops: float, now: int = 0) -> int:
    """One device's lanes for `count` searches of `steps` steps, where XLA tunes for each width.

    Tuning takes longer than most searches do. It is kept for every later program of that width, so
    there are only three widths, and a narrower one must save more work than its tuning costs. If
    the searches are under way in `now` lanes, each must keep a lane.
    """
    widths = [max(usual // divisor, 1) for divisor in _DIVISORS]
    if now:
        widths = [now, *(x for x in widths if count <= x < now)]

    def flops(width: int) -> float:
        searching = -(-count // width) * steps * (width * lane_flops + policy().overhead_flops)
        return searching + (policy().idle_flops if width < widths[0] else 0)

    return min(widths, key=flops)
