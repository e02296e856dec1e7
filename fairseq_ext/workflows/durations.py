"""Naming the time that a workflow expects to take."""

_MINUTE = 60
_HOUR = 3600


def name_duration(seconds: float) -> str:
    if seconds >= 2 * _HOUR:
        return f"{seconds / _HOUR:.1f} hours"
    if seconds >= 2 * _MINUTE:
        return f"{seconds / _MINUTE:.0f} minutes"
    return f"{max(round(seconds, -1), 10):.0f} seconds"
