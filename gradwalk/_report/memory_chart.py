"""Memory over a training step, as a drawing with the peak marked."""

from __future__ import annotations

from collections.abc import Iterator

from gradwalk._report.memory_plan import Curve
from gradwalk._report.names import in_bytes

_WIDTH, _TOP, _BASE = 920, 28, 200
_WIDTHS = {"forward": 4, "backward": 4, "optimizer": 1}  # relative: a count of ops is not a time


def chart(curve: Curve, limit: int | None) -> Iterator[str]:
    phases = {name: sizes for name, sizes in curve._asdict().items() if sizes}
    peak = max(map(max, phases.values()))
    unit = _WIDTH / sum(_WIDTHS[name] for name in phases)

    def height(size: int) -> float:
        return round(_BASE - (_BASE - _TOP) * size / max(peak, limit or 0, 1), 1)

    yield (
        f'<svg class="chart" viewBox="0 0 {_WIDTH} {_BASE + 24}" role="img" '
        f'aria-label="Memory over the step, with a peak of {in_bytes(peak)}">'
    )
    left = peak_at = 0.0
    for name, sizes in phases.items():
        width = unit * _WIDTHS[name]
        each = width / len(sizes)
        stairs = "".join(f"V{height(size)}h{each:.3f}" for size in sizes)
        yield f'<path class="area {name}" d="M{left:.1f} {_BASE}{stairs}V{_BASE}z"/>'
        yield f'<text x="{left + width / 2:.0f}" y="{_BASE + 18}">{name}</text>'
        if name == curve.phase_of_peak:
            peak_at = left + each * (sizes.index(peak) + 0.5)
        left += width
    if limit is not None:
        yield f'<path class="broken" d="M0 {height(limit)}H{_WIDTH}"/>'
        yield f'<text class="limit" y="{height(limit) - 6}">limit {in_bytes(limit)}</text>'
    yield (
        f'<circle cx="{min(peak_at, _WIDTH - 4):.1f}" cy="{height(peak)}" r="4"/>'
        f'<text x="{min(max(peak_at, 220), _WIDTH - 70):.0f}" y="{height(peak) - 10}">'
        f"peak {in_bytes(peak)}</text></svg>"
    )
