"""A demonstration shop in SQLite, in which every customer has bought a kettle."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

import engine

_PRICES = {"kettle": 80}


@dataclass(frozen=True)
class Customer:
    """The tools' `deps`. A model can neither see nor set them."""

    id: str


def find_customer(token: str) -> Customer | None:
    """Return the customer with `token`. This demonstration accepts `demo-NAME`; verify a real credential here."""
    name = token.removeprefix("demo-")
    return Customer(name) if name and name != token else None


def list_orders(context: engine.Context[Customer]) -> dict[str, int]:
    """List the customer's orders, each with the amount that can still be refunded."""
    with closing(_connect(context)) as database:
        return {order: _get_balance(database, context.deps, order) for order in _PRICES}


def issue_refund(context: engine.Context[Customer], order: str, amount: Annotated[int, Field(gt=0)]) -> str:
    """Refund part or all of one of the customer's orders."""
    with closing(_connect(context)) as database, database:
        database.execute("BEGIN IMMEDIATE")
        if amount > (balance := _get_balance(database, context.deps, order)):
            raise ValueError(f"amount={amount} exceeds the refundable balance of {balance}")
        database.execute("INSERT INTO refunds VALUES (?, ?, ?)", (context.deps.id, order, amount))
    return f"refunded {amount} to {context.deps.id}"


def get_service_status() -> str:
    """Report whether there is an outage."""
    return "all systems are operational"


def _connect(context: engine.Context[Customer]) -> sqlite3.Connection:
    database = sqlite3.connect(context.workspace / "shop.db", timeout=60)
    database.execute("CREATE TABLE IF NOT EXISTS refunds (customer TEXT, order_id TEXT, amount INTEGER)")
    return database


def _get_balance(database: sqlite3.Connection, customer: Customer, order: str) -> int:
    query = "SELECT coalesce(sum(amount), 0) FROM refunds WHERE customer = ? AND order_id = ?"
    return _PRICES.get(order, 0) - database.execute(query, (customer.id, order)).fetchone()[0]
