"""The noise types. A face is the labelled person (clean), another listed person (closed), or unlisted (open)."""

CLEAN, CLOSED, OPEN = range(3)
NOISE_TYPES = ("clean", "closed", "open")  # Tables and JSON files use these spellings.


def noise_rates(closed_rate: float, open_rate: float) -> dict[str, float]:
    """Return the two rates and their sum, under the keys that metrics.json and audit.json use."""
    return {"noise_rate": closed_rate + open_rate, "closed_rate": closed_rate, "open_rate": open_rate}
