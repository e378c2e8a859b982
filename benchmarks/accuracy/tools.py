"""Lookup tools over invented data, so that a model cannot answer without calling them."""

PRICES = {"kettle": 47, "toaster": 83, "blender": 129, "lamp": 36, "radio": 58, "heater": 214, "fan": 27, "iron": 64}
SUPPLIERS = dict(zip(PRICES, (f"supplier-{number}" for number in (71, 15, 38, 92, 44, 60, 23, 87)), strict=True))
PHONE_EXTENSIONS = dict(zip(SUPPLIERS.values(), (4107, 2286, 9353, 1748, 6519, 3062, 8871, 5494), strict=True))


def get_price(item: str) -> int:
    """Return an item's price in dollars."""
    return PRICES[item.lower().removesuffix("s")]


def get_supplier(item: str) -> str:
    """Return the id of an item's supplier."""
    return SUPPLIERS[item.lower().removesuffix("s")]


def get_phone_extension(supplier_id: str) -> int:
    """Return a supplier's phone extension."""
    return PHONE_EXTENSIONS[supplier_id]
