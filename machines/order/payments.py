"""A payment provider's API, simulated. A real one uses `key` to recognize a repeated request."""

from typing import TypedDict


class Payment(TypedDict):
    payment_id: str


def charge_card(order: str, amount: float, key: str) -> Payment:
    """Charge the card of an order."""
    return {"payment_id": f"charge-{key}"}


def refund_payment(payment_id: str) -> Payment:
    """Refund a charge in full."""
    return {"payment_id": f"refund-of-{payment_id}"}
