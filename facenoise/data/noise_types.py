"""What a label can be: right, another listed person's (closed-set noise), or nobody's listed (open-set noise)."""

CLEAN, CLOSED, OPEN = range(3)
NOISE_TYPES = ("clean", "closed", "open")  # As tables and JSON spell them.


def noise_rates(closed_rate: float, open_rate: float) -> dict[str, float]:
    """The two rates and their sum, under the keys that metrics.json and audit.json use."""
    return {"noise_rate": closed_rate + open_rate, "closed_rate": closed_rate, "open_rate": open_rate}
