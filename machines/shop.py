"""The tools of `clerk.yaml`. Their type hints and docstrings are sent to the model."""

PRICES = {"Flux Capacitor": 2500.0, "Hoverboard": 899.0, "Sonic Screwdriver": 49.5}
TAX_RATE = 0.21


def get_price(item: str) -> float:
    """Look up an item's price before tax."""
    for name, price in PRICES.items():
        if name.casefold() == item.strip().casefold():
            return price
    raise LookupError(f"the shop has no {item!r}; it sells {', '.join(PRICES)}")


def add_tax(amount: float) -> float:
    """Add tax to an amount, and give the total."""
    return round(amount * (1 + TAX_RATE), 2)
